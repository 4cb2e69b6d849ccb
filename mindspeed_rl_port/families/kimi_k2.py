"""Kimi K2: DeepSeek-V3 in other sizes, under a model_type that transformers does not know."""

from typing import Any

from mindspeed_rl_port.families.deepseek_v3 import DeepseekV3
from mindspeed_rl_port.families.shape import Fields


class KimiK2(DeepseekV3):
    model_type = "kimi_k2"

    @classmethod
    def for_transformers(cls, fields: Fields) -> dict[str, Any]:
        """The export has this type too, and so opens without the code of Kimi's repository."""
        return {**fields, "model_type": DeepseekV3.model_type}
