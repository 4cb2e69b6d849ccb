"""Tensors on the simulated device. Each storage has a twin on the host, which holds its values."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from simulator.ledger import LEDGER, DeviceError

CPU, META = torch.device("cpu"), torch.device("meta")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
DEVICE_KEY = torch._C.DispatchKey.PrivateUse1
_UNREADABLE_ADDRESS = 64  # native code that reads device memory crashes, as it would on hardware
_POINT_AT = torch.ops.aten.set_.source_Storage_storage_offset
_empty = torch.empty  # before the factories are redirected


class Memory:
    """What is behind one storage. `values` is None where only shapes are followed."""

    __slots__ = ("size", "values")

    def __init__(self, size: int, values: UntypedStorage | None) -> None:
        self.size, self.values = size, values
        LEDGER.allocate(size)

    def __del__(self) -> None:
        if LEDGER is not None:  # the interpreter may be ending
            LEDGER.allocate(-self.size)


def device() -> torch.device:
    """Its index is always 0, since torch lets a device that is written in Python have no other."""
    return torch.device(torch._C._get_privateuse1_backend_name(), 0)


def on_device(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def memory_of(tensor: Tensor) -> Memory:
    memory: Memory | None = getattr(tensor.untyped_storage(), "memory", None)
    if memory is None:
        raise DeviceError("a device storage is pickled or sliced, which is not simulated")
    return memory


def check_present(tensor: Tensor) -> Memory:
    memory = memory_of(tensor)
    if not memory.size and tensor.numel():
        raise DeviceError("an offloaded tensor is used")
    return memory


def twin(tensor: Tensor) -> Tensor:
    """A host view of the tensor's values, or a meta tensor if it has none."""
    values = check_present(tensor).values
    if values is None:
        return outline(tensor)
    return _empty(0, dtype=tensor.dtype, device=CPU).set_(
        values, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def outline(tensor: Tensor) -> Tensor:
    result: Tensor = torch.ops.aten.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META
    )
    return result


def allocate(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
    size: int,
    values: UntypedStorage | None,
    into: Tensor | None = None,
) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(_UNREADABLE_ADDRESS, device(), size)
    storage.memory = Memory(size, values)  # type: ignore[attr-defined]
    tensor = torch._C._acc.create_empty_tensor((0,), dtype) if into is None else into
    _POINT_AT.redispatch(CPU_KERNEL, tensor, storage, offset, shape, strides)
    return tensor


def adopt(result: Tensor, into: Tensor | None = None) -> Tensor:
    """A device tensor whose twin is `result`."""
    storage = result.untyped_storage()
    layout = (result.dtype, result.shape, result.stride(), int(result.storage_offset()), storage.nbytes())
    return allocate(*layout, None if result.is_meta else storage, into)


def make_storages_resizable() -> None:
    """torch cannot resize a storage that it did not allocate, and offloading is built on that."""

    def resize(storage: Any, size: int) -> Any:
        has_values = storage.memory.values is not None
        # Fresh device memory holds anything. These bits are NaN in every floating type.
        storage.memory = Memory(size, UntypedStorage(size).fill_(255) if has_values else None)
        return storage

    for name, ours in {
        "resizable": lambda storage: True,
        "nbytes": lambda storage: storage.memory.size,
        "resize_": resize,
    }.items():
        setattr(UntypedStorage, name, _for_device_storages(ours, getattr(UntypedStorage, name)))


def _for_device_storages(ours: Any, stock: Any) -> Any:
    return lambda storage, *args: (ours if hasattr(storage, "memory") else stock)(storage, *args)
