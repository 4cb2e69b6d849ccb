"""GLM-4.5 to 4.7: DeepSeek's experts, with grouped-query attention whose RoPE turns half of each head."""

from typing import Any

from mindspeed_rl_port.families.deepseek_v3 import GroupedExperts
from mindspeed_rl_port.families.shape import Fields


class Glm4Moe(GroupedExperts):
    model_type, model_class = "glm4_moe", "Glm4MoeForCausalLM"
    partial_rotary = 0.5

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.qkv_bias, self.qk_norm = bool(fields.get("attention_bias")), bool(fields.get("use_qk_norm"))

    @classmethod
    def block_values(cls) -> dict[str, tuple[Any, ...]]:
        return super().block_values() | dict.fromkeys(("add_qkv_bias", "qk_layernorm"), (False, True))

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        own = {"attention_bias": bool(block["add_qkv_bias"]), "use_qk_norm": bool(block["qk_layernorm"])}
        return super().fields_of_block(block) | own
