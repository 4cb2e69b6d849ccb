"""DeepSeek-V3 and R1: latent attention (MLA), and shared experts beside routed ones in groups."""

from math import log, sqrt
from typing import Any, ClassVar

from mindspeed_rl_port.families.experts import Experts
from mindspeed_rl_port.families.shape import NEEDED, Fields, Shape, rope_fields
from mindspeed_rl_port.families.tensors import (
    LAYER,
    ROWS,
    WHOLE,
    LinearSizes,
    WeightMapping,
    WeightTable,
    attention_tensors,
    mlp_tensors,
)

# Megatron's and a model block's name -> config.json's.
_SIZES = {
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}


class LatentAttention(Shape):
    qk_norm = needs_sequence_parallel = True
    config_class = "MLATransformerConfig"
    spec_options: ClassVar = {"multi_latent_attention": True}

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.kv_rank, self.plain_dim, self.rotary_dim, self.value_dim = map(self.size, _SIZES.values())
        self.kv_heads, self.head_dim = self.heads, self.plain_dim + self.rotary_dim
        self.query_rank, self.saved_blocks = self.size("q_lora_rank"), 4

    def tiny(self, tp: int) -> dict[str, Any]:
        ranks = {"kv_lora_rank": 12, "q_lora_rank": 12 if self.fields.get("q_lora_rank", True) else None}
        head = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
        return super().tiny(tp) | ranks | head | {"head_dim": 4, "qk_head_dim": 12}

    def tensors(self) -> WeightTable:
        return LAYER | attention_tensors(
            linear_q_proj=("q_proj", ROWS),
            linear_q_down_proj=("q_a_proj", WHOLE),
            q_layernorm=("q_a_layernorm", WHOLE),
            linear_q_up_proj=("q_b_proj", ROWS),
            linear_kv_down_proj=("kv_a_proj_with_mqa", WHOLE),
            kv_layernorm=("kv_a_layernorm", WHOLE),
            linear_kv_up_proj=("kv_b_proj", ROWS),
        )

    def projection_sizes(self) -> LinearSizes:
        queries, rank = self.heads * self.head_dim, self.query_rank
        through_rank = {"q_a_proj": (rank, self.hidden), "q_b_proj": (queries, rank)}
        return (through_rank if rank else {"q_proj": (queries, self.hidden)}) | {
            "kv_a_proj_with_mqa": (self.kv_rank + self.rotary_dim, self.hidden),
            "kv_b_proj": (self.heads * (self.plain_dim + self.value_dim), self.kv_rank),
            "o_proj": (self.hidden, self.heads * self.value_dim),
        }

    def foreign_tensors(self) -> WeightTable:
        query = "q_a_proj" if self.query_rank else "q_proj"
        down = WeightMapping((f"self_attn.{query}.weight", "self_attn.kv_a_proj_with_mqa.weight"), WHOLE)
        norm = attention_tensors(k_layernorm=("kv_a_layernorm", WHOLE))
        return {"self_attention.linear_qkv.weight": down} | norm

    def attention_sizes(self) -> dict[str, Any]:
        sizes = {key: self.fields.get(field) for key, field in _SIZES.items()}
        return {"multi_latent_attention": True, **sizes, "q_lora_rank": self.query_rank}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"q_lora_rank": self.query_rank or None, "rope_type": "rope"}

    def slots(self) -> dict[str, str]:
        linears = dict.fromkeys(("linear_q_down_proj", "linear_kv_down_proj"), "ReplicatedLinear")
        return linears | dict.fromkeys(("q_layernorm", "kv_layernorm"), "FixedEpsilonNorm")

    def adapt(self, attention: Any, rotary: Any) -> None:
        """Megatron's MLA has a rotary module of its own, and takes a magnitude from it only under YaRN."""
        attention.rotary_pos_emb, rotary.gives_magnitude = rotary, True
        attention.config.rope_type, attention.config.rotates_neighbours = "yarn", True

    def softmax_scale(self, magnitude: float) -> float:
        rope = self.fields["rope_parameters"]
        stretch = max(rope.get("factor") or 1, 1) if rope["rope_type"] != "default" else 1
        return float(1 + 0.1 * (rope.get("mscale_all_dim") or 0) * log(stretch)) ** 2 / sqrt(self.head_dim)

    def is_wrong_in_cpu_vllm(self) -> bool:
        """With plain RoPE, 0.32's log-probs are off by up to 2 nats after the first position."""
        rope = rope_fields(self.fields)
        return bool(rope.get("rope_type", rope.get("type", "default")) == "default")

    def attention_weights(self, tp: int) -> tuple[int, int]:
        query = (self.query_rank or self.hidden) * self.head_dim
        per_head = query + self.kv_rank * (self.plain_dim + self.value_dim) + self.value_dim * self.hidden
        return self.heads * per_head, self.hidden * (self.query_rank + self.kv_rank + self.rotary_dim)

    def attention_bytes(self, tp: int, own_rows: float, value_bytes: int, norm_bytes: int) -> float:
        # Queries, keys, values and the output at one head size, and the output at its own.
        heads = self.heads * (4 * self.head_dim + self.value_dim) / tp
        return heads * value_bytes + (self.query_rank + self.kv_rank) * (norm_bytes + value_bytes) * own_rows

    def cached_values(self, tp: int, in_vllm: bool) -> int:
        return self.kv_rank + self.rotary_dim if in_vllm else super().cached_values(tp, in_vllm)

    @classmethod
    def block_values(cls) -> dict[str, tuple[Any, ...]]:
        return super().block_values() | {"multi_latent_attention": (True,)} | dict.fromkeys(_SIZES, NEEDED)

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        same = {"num_key_value_heads": block["num_attention_heads"], "q_lora_rank": block["q_lora_rank"]}
        return same | {field: block[key] for key, field in _SIZES.items()}


class GroupedExperts(Experts):
    score_function, always_fp32 = "sigmoid", ("e_score_correction_bias",)

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.shared_experts = self.size("n_shared_experts")
        self.router_groups, self.top_groups = self.size("n_group"), self.size("topk_group")

    def has_experts(self, layer: int) -> bool:
        return super().has_experts(layer) and layer >= self.size("first_k_dense_replace")

    def tiny(self, tp: int) -> dict[str, Any]:
        dense_layers = min(self.fields.get("first_k_dense_replace", 1), 1)
        return super().tiny(tp) | {"first_k_dense_replace": dense_layers}

    def tensors(self) -> WeightTable:
        bias = {"mlp.router.selection_bias": WeightMapping(("mlp.gate.e_score_correction_bias",), WHOLE)}
        return super().tensors() | bias | mlp_tensors("mlp.shared_experts", "mlp.shared_experts")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "moe_shared_expert_intermediate_size": self.shared_ffn or None,
            "moe_router_num_groups": self.fields["n_group"],
            "moe_router_group_topk": self.fields["topk_group"],
            "moe_router_topk_scaling_factor": self.fields["routed_scaling_factor"],
        }

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        return super().fields_of_block(block) | {
            "n_routed_experts": block["num_experts"],
            "n_shared_experts": block["n_shared_experts"] or 0,
            "first_k_dense_replace": max(block["first_k_dense_replace"] or 0, 0),
            "n_group": block["moe_router_num_groups"] or 1,
            "topk_group": block["moe_router_group_topk"] or block["moe_router_num_groups"] or 1,
            "routed_scaling_factor": block["moe_router_topk_scaling_factor"] or 1.0,
        }


class DeepseekV3(GroupedExperts, LatentAttention):
    model_type, model_class = "deepseek_v3", "DeepseekV3ForCausalLM"
    fixed: ClassVar = {
        "attention_bias": False,
        "rope_interleave": True,
        "scoring_func": "sigmoid",  # without this and the next, vLLM routes V3 as if it were V2
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }
