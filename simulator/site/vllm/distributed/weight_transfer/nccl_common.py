"""vLLM's own communicator, over gloo. Like the real one, it has no time limit that a caller could set."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed.utils import StatelessProcessGroup


@dataclass(kw_only=True)
class NCCLWeightTransferInitInfo:
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    packed: bool = False
    packed_buffer_size_bytes: int = 1 << 30


class Communicator:
    def __init__(self, host: str, port: int, rank: int, size: int) -> None:
        assert os.environ.get("MSRL_SIMULATE"), "the communicator is disabled without an accelerator"
        self._rendezvous = StatelessProcessGroup.create(host, port, rank, size)
        self._group = dist.ProcessGroupGloo(self._rendezvous.store, rank, size)

    def broadcast(self, tensor: Tensor, src: int, stream: object = None) -> None:
        """Real peers that disagree on a size hang, or read garbage."""
        assert tensor.is_contiguous()
        sizes = torch.tensor([tensor.nbytes])
        self._group.broadcast(sizes, src).wait()
        assert int(sizes) == tensor.nbytes, "the two ends of a broadcast differ in size"
        self._group.broadcast(tensor.view(-1).view(torch.uint8), src).wait()


class PyNcclCommunicator(Communicator):
    def destroy(self) -> None:
        self._group.abort()


def trainer_init(init_info: dict[str, Any]) -> PyNcclCommunicator:
    assert os.environ.get("MSRL_SIMULATE") == "cuda", "the PyNccl communicator is disabled here"
    return PyNcclCommunicator(
        init_info["master_address"], init_info["master_port"], 0, init_info["world_size"]
    )
