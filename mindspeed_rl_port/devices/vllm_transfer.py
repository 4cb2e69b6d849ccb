"""vLLM's weight transfer between accelerators: what its workers are told, and the trainer's end of it."""

import socket
from collections.abc import Sequence

from torch import Tensor

TRANSFER_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
PACKED_BYTES = 128 << 20  # vLLM holds two such buffers at each end. Its default is 1 GiB


class Broadcaster:
    """Rank 0 of a transfer group, on the current device."""

    def __init__(self, backend: str, host: str, workers: int) -> None:
        with socket.create_server((host, 0)) as probe:
            port = probe.getsockname()[1]
        self._backend = backend
        self.init_info = {
            "master_address": host,
            "master_port": port,
            "rank_offset": 1,
            "world_size": 1 + workers,
            "packed": True,
            "packed_buffer_size_bytes": PACKED_BYTES,
        }

    def connect(self) -> None:
        """While the workers are given `init_info`."""
        if self._backend == "hccl":
            from vllm_ascend.distributed.weight_transfer import hccl_common, packed_tensor

            self._group = hccl_common.trainer_init(self.init_info)
            self._produce = packed_tensor.packed_broadcast_producer
        else:
            from vllm.distributed.weight_transfer import nccl_common, packed_tensor

            self._group = nccl_common.trainer_init(self.init_info)
            self._produce = packed_tensor.packed_nccl_broadcast_producer

    def send(self, tensors: Sequence[tuple[str, Tensor]]) -> None:
        """While the workers are in one call of `update_weights`. Returns once the tensors have left."""
        self._produce(iter(tensors), self._group, 0, lambda item: item[1], PACKED_BYTES)

    def close(self) -> None:
        """NCCL aborts a broadcast that hangs. HCCL waits for it, up to HCCL_EXEC_TIMEOUT."""
        if self._backend == "hccl":
            self._group.close()
        else:
            self._group.destroy()
