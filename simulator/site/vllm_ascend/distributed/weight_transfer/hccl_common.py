from typing import Any

from vllm.distributed.weight_transfer.nccl_common import Communicator
from vllm_ascend import is_active


class PyHcclCommunicator(Communicator):
    def close(self) -> None:
        self._group.abort()


def trainer_init(init_info: dict[str, Any]) -> PyHcclCommunicator:
    assert is_active(), "the HCCL communicator is unavailable here"
    return PyHcclCommunicator(
        init_info["master_address"], init_info["master_port"], 0, init_info["world_size"]
    )
