import os
from typing import ClassVar

from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine


class WeightTransferEngineFactory:
    """vllm-ascend adds hccl. The name nccl exists everywhere, and works only on NVIDIA."""

    engines: ClassVar[dict[str, type]] = {
        {"npu": "hccl"}.get(os.environ.get("MSRL_SIMULATE", ""), "nccl"): NCCLWeightTransferEngine
    }

    @classmethod
    def register_engine(cls, name: str, engine: type) -> None:
        if name in cls.engines:
            raise ValueError(f"Weight transfer engine '{name}' is already registered.")
        cls.engines[name] = engine
