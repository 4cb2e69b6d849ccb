"""Give this process a simulated accelerator. That changes torch for good, so a rank or a child does it."""

import os
import sys
from typing import Any

import torch
import torch.utils._device
from torch import Tensor

from simulator import as_cuda, collectives, kernels, pinned, tensors
from simulator.driver import DRIVER, device_module
from simulator.launch import IMPORT_PATHS
from simulator.vendors import ascend, compiler, flash, fused_norm, products

_NAMES = {"cuda": "simulated_cuda", "npu": "npu"}  # torch keeps "cuda" for itself
_LIBRARIES: list[torch.library.Library] = []  # their kernels last only as long as they do


def install(kind: str, shapes_only: bool = False) -> None:
    if DRIVER.kind:
        assert kind == DRIVER.kind, "a process has one kind of device"
        return
    DRIVER.kind, DRIVER.shapes_only = kind, shapes_only
    os.environ["MSRL_SIMULATE"] = kind
    sys.path += [path for path in IMPORT_PATHS[kind] if path not in sys.path]
    sys.modules["fla"] = None  # type: ignore[assignment]  # a real one's Triton kernels cannot run here
    sys.meta_path.insert(0, _MegatronStartsTheDriver())

    name = _NAMES[kind]
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, device_module(name))
    torch.autograd.set_multithreading_enabled(False)  # autograd has no thread for such a device
    torch.utils._device._device_constructors()  # `with device:` must know the factories before we wrap them
    aten = torch.library.Library("aten", "IMPL")
    _LIBRARIES.append(aten)
    kernels.register(aten)
    tensors.make_storages_resizable()
    compiler.install()
    pinned.install()
    collectives.install()
    (_install_cuda if kind == "cuda" else _install_ascend)(aten)


def _install_cuda(aten: torch.library.Library) -> None:
    as_cuda.redirect()
    torch.backends.cuda.is_built = lambda: True
    flash.install(aten, kernels.Kernel)
    fused_norm.install(aten)
    products.install(aten)
    stock_type = Tensor.type

    def type_as_cuda(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = stock_type(tensor, *args, **kwargs)
        return result.replace(_NAMES["cuda"], "cuda") if isinstance(result, str) else result

    Tensor.type = type_as_cuda  # type: ignore[assignment, method-assign]


def _install_ascend(aten: torch.library.Library) -> None:
    """Nothing that says "cuda" works until the product has imported transfer_to_npu."""
    _LIBRARIES.append(torch.library.Library("npu", "FRAGMENT"))
    ascend.install(_LIBRARIES[-1], kernels.Kernel)


class _MegatronStartsTheDriver:
    """Importing megatron-core 0.21 asks for the device's name. So, here, does importing any version."""

    def find_spec(self, name: str, *unused: Any) -> None:
        if name == "megatron.core":
            DRIVER.start()
