"""Qwen3's models with experts."""

from typing import Any

from mindspeed_rl_port.families.experts import Experts
from mindspeed_rl_port.families.qwen3 import Qwen3
from mindspeed_rl_port.families.shape import Fields


def is_sparse(fields: Fields, layer: int) -> bool:
    step, dense = fields.get("decoder_sparse_step") or 1, fields.get("mlp_only_layers") or ()
    return layer not in dense and (layer + 1) % step == 0


class Qwen3Moe(Experts, Qwen3):
    model_type, model_class = "qwen3_moe", "Qwen3MoeForCausalLM"
    reads_layer_types = False

    def slides(self, layer: int) -> bool:
        return True

    def has_experts(self, layer: int) -> bool:
        return super().has_experts(layer) and is_sparse(self.fields, layer)

    @classmethod
    def block_values(cls) -> dict[str, tuple[Any, ...]]:
        plain_router = {"moe_router_num_groups": (1,), "moe_router_topk_scaling_factor": (1,)}
        return super().block_values() | {"n_shared_experts": (0,)} | plain_router

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        dense = list(range(block["first_k_dense_replace"] or 0))
        own = {"num_experts": block["num_experts"], "mlp_only_layers": dense}
        return super().fields_of_block(block) | own
