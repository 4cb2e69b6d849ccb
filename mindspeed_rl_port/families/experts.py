"""Routed experts, which a family lists first among its bases. A layer without them has the dense MLP."""

from typing import Any

from mindspeed_rl_port.families.shape import NEEDED, Fields, Shape
from mindspeed_rl_port.families.tensors import WHOLE, WeightMapping, WeightTable, mlp_tensors


class Experts(Shape):
    needs_sequence_parallel = True

    def __init__(self, fields: Fields) -> None:
        self.fields, self.renormalises = fields, bool(fields.get("norm_topk_prob"))
        self.experts = self.size("num_experts", "num_local_experts", "n_routed_experts")
        self.expert_ffn, self.top_k = self.size("moe_intermediate_size"), self.size("num_experts_per_tok")
        super().__init__(fields)

    def tiny(self, tp: int) -> dict[str, Any]:
        return super().tiny(tp) | {"moe_intermediate_size": 8 * tp}

    def tensors(self) -> WeightTable:
        router = {"mlp.router.weight": WeightMapping(("mlp.gate.weight",), WHOLE)}
        return super().tensors() | router | mlp_tensors("mlp.experts.local_experts.{}", "mlp.experts.{}")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "num_moe_experts": self.experts,
            "moe_ffn_hidden_size": self.expert_ffn,
            "moe_router_topk": self.top_k,
            "moe_router_pre_softmax": True,
            "moe_router_score_function": self.score_function,
        }

    @classmethod
    def block_values(cls) -> dict[str, tuple[Any, ...]]:
        return super().block_values() | {
            "num_experts": NEEDED,
            "moe_router_score_function": (cls.score_function,),
            "moe_router_enable_expert_bias": (cls.score_function == "sigmoid",),
        }

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        return super().fields_of_block(block) | {
            "moe_intermediate_size": block["moe_ffn_hidden_size"] or block["ffn_hidden_size"],
            "num_experts_per_tok": block["moe_router_topk"] or 2,
            "norm_topk_prob": bool(block["norm_topk_prob"]),
        }
