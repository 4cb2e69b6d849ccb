"""vLLM's weight transfer on each device: what its workers are told, and the trainer's end of the wire."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.devices.vllm_platform import forget_cpu_expert_kernels

TRANSFER_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
PACKED_BYTES = 128 << 20  # vLLM holds two such buffers at each end. Its default is 1 GiB


def transfer_info(kind: str, host: str, port: int, workers: int) -> dict[str, Any]:
    """For both ends, whose defaults for `packed` differ. Packing needs a device's streams."""
    return {
        "master_address": host,
        "master_port": port,
        "rank_offset": 1,
        "world_size": 1 + workers,
        "packed": kind != "cpu",
        "packed_buffer_size_bytes": PACKED_BYTES,
    }


class Broadcaster:
    """Rank 0 of a transfer group, on the current device. Building it waits for vLLM's workers."""

    def __init__(self, kind: str, info: dict[str, Any]) -> None:
        self._kind = kind
        if kind == "cpu":
            self._group: Any = _GlooGroup(info["master_address"], info["master_port"], 0, info["world_size"])
            return
        if kind == "npu":
            from vllm_ascend.distributed.weight_transfer.hccl_common import trainer_init
            from vllm_ascend.distributed.weight_transfer.packed_tensor import (
                packed_broadcast_producer as producer,
            )
        else:
            from vllm.distributed.weight_transfer.nccl_common import trainer_init
            from vllm.distributed.weight_transfer.packed_tensor import (
                packed_nccl_broadcast_producer as producer,
            )
        self._group, self._producer = trainer_init(info), producer

    def send(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        """Returns once the workers have them, in one call of `update_weights`."""
        if self._kind == "cpu":
            for _, tensor in tensors:
                self._group.broadcast(tensor.contiguous(), src=0)
        else:
            self._producer(iter(tensors), self._group, 0, lambda item: item[1].contiguous(), PACKED_BYTES)

    def close(self) -> None:
        """NCCL aborts a broadcast that hangs. HCCL waits for it, up to HCCL_EXEC_TIMEOUT."""
        self._group.close() if self._kind == "npu" else self._group.destroy()


class _GlooGroup:
    """What vLLM's transfer engine needs of a communicator, for the CPU, where vLLM has none."""

    def __init__(self, host: str, port: int, rank: int, size: int) -> None:
        from vllm.distributed.utils import StatelessProcessGroup

        self._rendezvous = StatelessProcessGroup.create(host, port, rank, size)
        self._group = dist.ProcessGroupGloo(self._rendezvous.store, rank, size)

    def broadcast(self, tensor: Tensor, src: int, stream: object = None) -> None:
        self._group.broadcast(tensor, src).wait()

    def destroy(self) -> None:
        self._group.abort()


def register_gloo_transfer() -> None:
    """In each of vLLM's workers. It is vLLM's engine for NCCL, with another communicator."""
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

    class GlooTransfer(NCCLWeightTransferEngine):  # type: ignore[misc]
        def init_transfer_engine(self, info: Any) -> None:
            parallel = self.parallel_config
            rank = info.rank_offset + parallel.data_parallel_index * parallel.world_size + parallel.rank
            self.model_update_group = _GlooGroup(info.master_address, info.master_port, rank, info.world_size)

        def start_weight_update(self) -> None:
            forget_cpu_expert_kernels(self.model)
            super().start_weight_update()

    WeightTransferEngineFactory.register_engine(TRANSFER_BACKENDS["cpu"], GlooTransfer)
