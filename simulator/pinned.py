"""Pinned host memory. torch rounds each block up to a power of two, and keeps it when it is freed."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from simulator.ledger import LEDGER

_cached: Counter[int] = Counter()  # free blocks, by size


def pin(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    if storage.nbytes():
        size = 1 << (storage.nbytes() - 1).bit_length()
        if _cached[size]:
            _cached[size] -= 1
        else:
            LEDGER.pinned.add(size)
        weakref.finalize(storage, _cached.update, [size])
    return tensor


def install() -> None:
    for name in ("empty", "empty_like", "zeros", "ones", "tensor"):
        setattr(torch, name, _pinning(getattr(torch, name)))
    Tensor.pin_memory = lambda tensor: pin(tensor.clone())  # type: ignore[method-assign, misc, assignment]


def _pinning(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        tensor = factory(*args, **kwargs)
        return pin(tensor) if pin_memory else tensor

    return create
