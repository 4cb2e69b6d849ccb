"""Move tensors' memory to the host and back, and say how much room a device has."""

import os
import socket
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn


class Parking:
    """Shrinks storages to nothing and grows them again, so every view of them is valid afterwards.

    Copies are queued on the current stream, behind the work that wrote the tensors. Nothing waits.
    """

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._parked: dict[UntypedStorage, tuple[int, UntypedStorage | None]] = {}

    def park(self, tensors: Iterable[Tensor], keep_values: bool = True) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.device.type != self._place.type or not storage.nbytes() or not storage.resizable():
                continue
            saved = None
            if keep_values:
                room = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=self._place.type != "cpu")
                saved = room.untyped_storage().copy_(storage, non_blocking=True)
            self._parked[storage] = storage.nbytes(), saved
            storage.resize_(0)

    def fetch(self, tensors: Iterable[Tensor]) -> None:
        """Those that were parked without their values come back as zeros."""
        for tensor in tensors if self._parked else ():
            if (storage := tensor.untyped_storage()) in self._parked:
                size, saved = self._parked.pop(storage)
                storage.resize_(size)
                if saved is None:
                    tensor.zero_()
                else:
                    storage.copy_(saved, non_blocking=True)

    def wherever(self, tensor: Tensor) -> Tensor:
        """The tensor's values to read or write in place: its host copy if it is parked."""
        _, saved = self._parked.get(tensor.untyped_storage(), (0, None))
        if saved is None:
            return tensor
        torch.get_device_module(self._place).synchronize()  # the copy may still be on its way
        view = torch.empty(0, dtype=tensor.dtype)
        return view.set_(saved, tensor.storage_offset(), tensor.shape, tensor.stride())


def keep_activations_on_host(module: nn.Module) -> None:
    """What the module saves for its backward pass waits on the host."""
    module.forward = partial(_with_host_activations, module.forward)


def _with_host_activations(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host):
        return forward(*args, **kwargs)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device | None]:
    # Unlike torch's save_on_cpu, this leaves weights alone: a copy frees nothing, and has no main_grad.
    if isinstance(tensor, nn.Parameter):
        return tensor, None
    room = torch.empty_like(tensor, device="cpu", pin_memory=tensor.device.type != "cpu")
    return room.copy_(tensor.detach(), non_blocking=True), tensor.device


def _from_host(saved: tuple[Tensor, torch.device | None]) -> Tensor:
    tensor, device = saved
    return tensor if device is None else tensor.to(device, non_blocking=True)


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def room_bytes(place: torch.device) -> int:
    """An accelerator's free memory, or this rank's share of its machine's. Every rank must call it."""
    if place.type != "cpu":
        return int(torch.get_device_module(place).mem_get_info()[0])
    hosts = [""] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    return host_bytes() // hosts.count(socket.gethostname())
