"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers, with a delta net's inputs ordered by key head."""

from mindspeed_rl_port.families.qwen3_5 import GatedSharedExpert, Hybrid
from mindspeed_rl_port.families.qwen3_moe import is_sparse


class Qwen3Next(GatedSharedExpert, Hybrid):
    model_type, model_class = "qwen3_next", "Qwen3NextForCausalLM"
    by_key_head = True

    def has_experts(self, layer: int) -> bool:
        return super().has_experts(layer) and is_sparse(self.fields, layer)

    def delta_inputs(self) -> dict[str, int]:
        wide = self.delta.conv_channels + self.delta.value_channels
        return {"in_proj_qkvz": wide, "in_proj_ba": 2 * self.delta.value_heads}
