"""One worker's end of a weight transfer."""

from typing import Any

import torch
from vllm.distributed.weight_transfer.nccl_common import Communicator, NCCLWeightTransferInitInfo


class NCCLWeightTransferEngine:
    def __init__(self, parallel_config: Any, model: Any) -> None:
        self.parallel_config, self.model_config = parallel_config, None
        self.model = self._default_model = model
        self.packed = False

    def init_transfer_engine(self, info: NCCLWeightTransferInitInfo) -> None:
        parallel = self.parallel_config
        rank = info.rank_offset + parallel.data_parallel_index * parallel.world_size + parallel.rank
        self.packed, self._buffer_bytes = info.packed, info.packed_buffer_size_bytes
        self.model_update_group = Communicator(info.master_address, info.master_port, rank, info.world_size)

    def set_weight_update_target(self, model: Any, model_config: Any) -> None:
        self.model = model

    def reset_weight_update_target(self) -> None:
        self.model = self._default_model

    def start_weight_update(self) -> None:
        self.model.start_reload()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        assert update_info.keys() == {"names", "shapes", "dtype_names"}
        assert update_info["names"], "without names, vLLM expects the previous update again"
        dtypes = [getattr(torch, name) for name in update_info["dtype_names"]]
        infos = zip(update_info["names"], update_info["shapes"], dtypes, strict=True)
        if self.packed:
            from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_consumer

            load = self.model.load_weights
            packed_nccl_broadcast_consumer(infos, self.model_update_group, load, self._buffer_bytes)
            return
        for name, shape, dtype in infos:
            tensor = torch.empty(shape, dtype=dtype)
            self.model_update_group.broadcast(tensor, src=0, stream=None)
            self.model.load_weights([(name, tensor)])

    def finish_weight_update(self) -> None:
        self.model.finish_reload()
