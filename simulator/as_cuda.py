"""Point what says "cuda" at the simulated device, as transfer_to_npu points it at an NPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from simulator.tensors import device, on_device

_FACTORIES = """
    arange as_tensor empty empty_like empty_strided eye full full_like ones ones_like rand randint randn
    tensor zeros zeros_like"""
_METHODS = "to new_empty new_full new_ones new_tensor new_zeros"


def redirect() -> None:
    ours = torch.get_device_module(device())
    vars(torch.cuda).update({name: value for name, value in vars(ours).items() if not name.startswith("__")})
    torch.cuda.random.get_rng_state = ours.get_rng_state
    for owner, names in ((torch, _FACTORIES), (Tensor, _METHODS), (torch.nn.Module, "to")):
        for name in names.split():
            setattr(owner, name, _redirected(getattr(owner, name)))
    Tensor.cuda = lambda tensor, *args, **kwargs: tensor.to(
        device(), non_blocking=kwargs.get("non_blocking", False)
    )  # type: ignore[method-assign, assignment]
    Tensor.is_cuda = property(on_device)  # type: ignore[assignment]


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = device() if type(kwargs["device"]) is int else _ours(kwargs["device"])
        return function(*map(_ours, args), **kwargs)

    return call


def _ours(value: Any) -> Any:
    return device() if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value
