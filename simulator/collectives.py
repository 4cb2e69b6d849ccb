"""NCCL and HCCL: their contract, over gloo. On shapes alone, every peer is taken to be like this rank."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeProcessGroup

from mindspeed_rl_port.config.hardware import NCCL_MIB
from simulator.driver import DRIVER
from simulator.ledger import LEDGER, DeviceError
from simulator.nested import map_tensors, tensors_in
from simulator.tensors import CPU, device, on_device, twin

BACKENDS = {"cuda": "nccl", "npu": "hccl"}
_COMMON = {torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
_BYTES = {torch.uint8, torch.bool}
_MOVED = {
    "cuda": _COMMON | _BYTES | {torch.float64},
    "npu": _COMMON | _BYTES | {torch.float64, torch.int16, torch.uint16, torch.uint32, torch.uint64},
}
# torch-npu reduces bytes and booleans as int32.
_REDUCED = {"cuda": _MOVED["cuda"], "npu": _COMMON | _BYTES | {torch.int16}}
_COLLECTIVES = """
    allreduce allreduce_coalesced reduce reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced
    allgather all_gather_single all_gather_single_coalesced gather scatter broadcast alltoall
    all_to_all_single send recv barrier"""


class _Finished:
    def wait(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class Communicator(dist.ProcessGroup):
    # On shapes alone, what a pipeline's neighbour would announce as the shape of its next message.
    announced_shape: tuple[int, ...] = ()

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._store = store
        self._host = dist.ProcessGroup(store, rank, size)
        if DRIVER.shapes_only:
            backend = FakeProcessGroup._create_internal(rank, size)
        else:
            backend = dist.ProcessGroupGloo(store, rank, size, timeout)
        for group, place in ((self._host, CPU), (self, device())):
            group._register_backend(place, dist.ProcessGroup.BackendType.GLOO, backend)
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    def get_group_store(self) -> dist.Store:
        return self._store

    def _run(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in((args, kwargs)):
            _check(name, tensor)
        self._connect()
        args, kwargs = map_tensors(twin, (args, kwargs))
        if name == "barrier":
            LEDGER.wait()
            args, kwargs = (dist.BarrierOptions(),), {}
        if DRIVER.shapes_only:
            self._imitate_peers(name, args)
            return _Finished()
        if name == "allgather" and len({output.shape for output in args[0][0]}) > 1:
            return self._gather_unevenly(args[0][0], args[1][0])
        if "reduce" not in name:
            args = map_tensors(_in_a_dtype_of_gloo, args)
        return getattr(self._host, name)(*args, **kwargs)

    def _connect(self) -> None:
        """A communicator takes its buffers at its first use, outside torch's allocator."""
        if self.size() > 1 and self.group_name not in LEDGER.communicators:
            DRIVER.check_variables()
            LEDGER.communicators[self.group_name] = self.group_desc, self.size()
            mib = 2 * int(os.environ.get("HCCL_BUFFSIZE", "200")) if DRIVER.kind == "npu" else NCCL_MIB
            LEDGER.communicator_bytes += mib * 2**20

    def _gather_unevenly(self, outputs: list[Tensor], own: Tensor) -> _Finished:
        """The vendors' libraries take outputs of several sizes, and gloo does not."""
        outputs[self.rank()].copy_(own)
        for rank, output in enumerate(outputs):
            self._host.broadcast(output, rank).wait()
        return _Finished()

    def _imitate_peers(self, name: str, args: tuple[Any, ...]) -> None:
        tensors = tensors_in(args)
        if any(tensor.is_meta for tensor in tensors):
            return
        if name == "all_gather_single":
            args[0].view(self.size(), -1).copy_(args[1].reshape(1, -1))
        elif name == "allgather":
            for output in args[0][0]:
                output.copy_(args[1][0])
        elif name == "recv":
            tensors[0].copy_(torch.tensor(self.announced_shape))


def _check(name: str, tensor: Tensor) -> None:
    library = BACKENDS[DRIVER.kind].upper()
    if not on_device(tensor):
        raise DeviceError(f"{library}'s {name} is given a host tensor")
    if tensor.dtype not in (_REDUCED if "reduce" in name else _MOVED)[DRIVER.kind]:
        raise DeviceError(f"{library}'s {name} does not take {tensor.dtype}")
    if name != "allgather" and not tensor.is_contiguous():
        raise DeviceError(f"{library}'s {name} is given a tensor that is not contiguous")


def _in_a_dtype_of_gloo(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in _MOVED["cuda"] else tensor.view(-1).view(torch.uint8)


def _collective(name: str) -> Callable[..., Any]:
    return lambda group, *args, **kwargs: group._run(name, args, kwargs)


for _name in _COLLECTIVES.split():
    setattr(Communicator, _name, _collective(_name))


def install() -> None:
    name = {"cuda": "simulated_nccl", "npu": "hccl"}[DRIVER.kind]
    dist.Backend.register_backend(name, Communicator, devices=[device().type])
    # For the name "nccl", torch builds its own backend and looks at no plug-in.
    build = dist.distributed_c10d._new_process_group_helper

    def build_ours(size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any) -> Any:
        return build(size, rank, ranks, name if backend == "nccl" else backend, *args, **kwargs)

    dist.distributed_c10d._new_process_group_helper = build_ours  # type: ignore[assignment]
