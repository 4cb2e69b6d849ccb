"""vLLM has no weight transfer for a CPU. This gives its engine for NCCL a communicator over gloo."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.devices.vllm_platform import forget_cpu_expert_kernels
from mindspeed_rl_port.devices.vllm_transfer import TRANSFER_BACKENDS
from mindspeed_rl_port.rollout.separate.link import Link


class _Communicator:
    def __init__(self, link: Link, rank: int, size: int) -> None:
        store, timeout = dist.PrefixStore("vllm/gloo", link.store), timedelta(seconds=link.timeout_s)
        self.group: Any = dist.ProcessGroupGloo(store, rank, size, timeout)

    def broadcast(self, tensor: Tensor, src: int, stream: object = None) -> None:
        self.group.broadcast(tensor, src).wait()

    def destroy(self) -> None:
        self.group.abort()


class GlooBroadcaster:
    """The trainer's end, used as a `Broadcaster` is. Tensors go one by one, since packing needs streams."""

    def __init__(self, link: Link, workers: int) -> None:
        self._link, self._size = link, 1 + workers
        # The two ends meet in the link's store, and this is the one field that can say where that is.
        meeting = json.dumps([link.timeout_s, link.address])
        self.init_info = {
            "master_address": meeting,
            "master_port": 0,
            "rank_offset": 1,
            "world_size": self._size,
        }

    def connect(self) -> None:
        self._communicator = _Communicator(self._link, 0, self._size)

    def send(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        for _, tensor in tensors:
            self._communicator.broadcast(tensor.contiguous(), src=0)

    def close(self) -> None:
        self._communicator.destroy()


def register_gloo_transfer() -> None:
    """In each of vLLM's workers."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

    class GlooTransfer(NCCLWeightTransferEngine):  # type: ignore[misc]
        def init_transfer_engine(self, info: Any) -> None:
            parallel, (timeout_s, address) = self.parallel_config, json.loads(info.master_address)
            rank = info.rank_offset + parallel.data_parallel_index * parallel.world_size + parallel.rank
            self.model_update_group = _Communicator(Link(timeout_s, tuple(address)), rank, info.world_size)

        def start_weight_update(self) -> None:
            forget_cpu_expert_kernels(self.model)
            super().start_weight_update()

    WeightTransferEngineFactory.register_engine(TRANSFER_BACKENDS["cpu"], GlooTransfer)
