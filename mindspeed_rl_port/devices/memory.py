"""Move tensors' memory to the host and back, and say how much room a device has."""

import os
import socket
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn

SMALLEST_PIECE = 1 << 16  # bytes of a host copy


class HostCopy:
    """Shrinks storages to nothing and grows them again, so every view of them is valid afterwards.

    Copies are queued on the current stream, behind the work that wrote the tensors. Nothing waits.
    """

    def __init__(self, place: torch.device, is_frozen: bool = False) -> None:
        """Frozen values never change, so the host keeps its first copy of them."""
        self._place, self._is_frozen = place, is_frozen
        self._kept: dict[UntypedStorage, list[Tensor]] = {}
        self._offloaded: dict[UntypedStorage, tuple[int, list[Tensor]]] = {}  # its size, and its host copy

    def move_to_host(self, tensors: Iterable[Tensor], keep_values: bool = True) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.device.type != self._place.type or not storage.nbytes() or not storage.resizable():
                continue
            copies = self._kept.get(storage, [])
            if keep_values and not copies:
                copies = [_copy_on_host(piece) for piece in _pieces(storage)]
            if self._is_frozen:
                self._kept[storage] = copies
            self._offloaded[storage] = storage.nbytes(), copies
            storage.resize_(0)

    def move_to_device(self, tensors: Iterable[Tensor]) -> None:
        """Those that were offloaded without their values come back as zeros."""
        for tensor in tensors if self._offloaded else ():
            if (storage := tensor.untyped_storage()) in self._offloaded:
                size, copies = self._offloaded.pop(storage)
                storage.resize_(size)
                if not copies:
                    tensor.zero_()
                    continue
                for piece, copy in zip(_pieces(storage), copies, strict=True):
                    piece.copy_(copy, non_blocking=True)

    def runs_of_values(self, tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Runs of a contiguous tensor's values and where each starts, to read or write in place.

        They are its host copy if it is offloaded.
        """
        _, copies = self._offloaded.get(tensor.untyped_storage(), (0, []))
        if not copies:
            yield 0, tensor.view(-1)
            return
        torch.get_device_module(self._place).synchronize()  # the copy may still be on its way
        start = -int(tensor.storage_offset())
        for values in (copy.view(tensor.dtype) for copy in copies):
            if len(own := values[max(-start, 0) : max(tensor.numel() - start, 0)]):
                yield max(start, 0), own
            start += len(values)


def _copy_on_host(tensor: Tensor) -> Tensor:
    room = torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)
    return room.copy_(tensor.detach(), non_blocking=True)


def _pieces(storage: UntypedStorage) -> tuple[Tensor, ...]:
    """Its bytes, in powers of two and a small rest, since torch rounds pinned memory up to one.

    torch's own remedy, pinned_max_round_threshold_mb, may hand out a cached block that is too small.
    """
    sizes, rest = [], storage.nbytes()
    while rest > max(storage.nbytes() // 32, SMALLEST_PIECE):
        sizes.append(1 << rest.bit_length() - 1)
        rest -= sizes[-1]
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.split([*sizes, rest] if rest else sizes)


def keep_activations_on_host(module: nn.Module) -> None:
    """What the module saves for its backward pass waits on the host."""
    module.forward = partial(_with_host_activations, module.forward)


def _with_host_activations(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_to_host, _from_host):
        return forward(*args, **kwargs)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device | None]:
    # Unlike torch's save_on_cpu, this leaves weights alone: a copy frees nothing, and has no main_grad.
    return (tensor, None) if isinstance(tensor, nn.Parameter) else (_copy_on_host(tensor), tensor.device)


def _from_host(saved: tuple[Tensor, torch.device | None]) -> Tensor:
    tensor, device = saved
    return tensor if device is None else tensor.to(device, non_blocking=True)


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def room_bytes(place: torch.device) -> int:
    """An accelerator's free memory, or this rank's share of its machine's. Every rank must call it."""
    if place.type != "cpu":
        return int(torch.get_device_module(place).mem_get_info()[0])
    if not dist.is_initialized():  # a separate sampler, which knows of no others
        return host_bytes()
    hosts = [""] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    return host_bytes() // hosts.count(socket.gethostname())
