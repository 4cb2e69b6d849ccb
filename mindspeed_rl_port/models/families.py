"""One table per model family: its tensors, its Megatron settings and the fields it cannot vary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers import (
    DeepseekV3ForCausalLM,
    LlamaForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    Qwen2ForCausalLM,
    Qwen3ForCausalLM,
    Qwen3MoeForCausalLM,
)

ROWS, COLUMNS, WHOLE = 0, 1, None


class WeightMapping(NamedTuple):
    """A Megatron tensor as Hugging Face tensors, stacked by rows within each tensor-parallel shard."""

    parts: tuple[str, ...]
    split: int | None  # the dimension that tensor parallelism cuts
    per_kv_head: bool = False  # the parts alternate once per KV head


# Keys are Megatron's names. In a layer, both sides leave out its prefix, and {} is an expert's number.
Table = Mapping[str, WeightMapping]

ENDS: Table = {
    "embedding.word_embeddings.weight": WeightMapping(("model.embed_tokens.weight",), ROWS),
    "decoder.final_layernorm.weight": WeightMapping(("model.norm.weight",), WHOLE),
    "output_layer.weight": WeightMapping(("lm_head.weight",), ROWS),
    "output_layer.score": WeightMapping(("score.weight",), WHOLE),
}


def _mlp(megatron: str, hf: str) -> Table:
    return {
        f"{megatron}.linear_fc1.weight": WeightMapping(
            (f"{hf}.gate_proj.weight", f"{hf}.up_proj.weight"), ROWS
        ),
        f"{megatron}.linear_fc2.weight": WeightMapping((f"{hf}.down_proj.weight",), COLUMNS),
    }


def _qkv(kind: str) -> Table:
    parts = tuple(f"self_attn.{letter}_proj.{kind}" for letter in "qkv")
    return {f"self_attention.linear_qkv.{kind}": WeightMapping(parts, ROWS, per_kv_head=True)}


def _attention(**renamed: tuple[str, int | None]) -> Table:
    return {
        f"self_attention.{name}.weight": WeightMapping((f"self_attn.{hf}.weight",), split)
        for name, (hf, split) in renamed.items()
    }


_LAYER: Table = {
    "input_layernorm.weight": WeightMapping(("input_layernorm.weight",), WHOLE),
    "pre_mlp_layernorm.weight": WeightMapping(("post_attention_layernorm.weight",), WHOLE),
    **_attention(linear_proj=("o_proj", COLUMNS)),
    **_mlp("mlp", "mlp"),
}
_QK_NORM = _attention(q_layernorm=("q_norm", WHOLE), k_layernorm=("k_norm", WHOLE))
_EXPERTS: Table = {
    "mlp.router.weight": WeightMapping(("mlp.gate.weight",), WHOLE),
    **_mlp("mlp.experts.local_experts.{}", "mlp.experts.{}"),
}
_LATENT_ATTENTION = _attention(
    linear_q_proj=("q_proj", ROWS),
    linear_q_down_proj=("q_a_proj", WHOLE),
    q_layernorm=("q_a_layernorm", WHOLE),
    linear_q_up_proj=("q_b_proj", ROWS),
    linear_kv_down_proj=("kv_a_proj_with_mqa", WHOLE),
    kv_layernorm=("kv_a_layernorm", WHOLE),
    linear_kv_up_proj=("kv_b_proj", ROWS),
)


@dataclass(frozen=True)
class Family:
    model: type[PreTrainedModel]  # transformers' own
    layer: Table
    # TransformerConfig arguments beyond those that every family shares.
    settings: Callable[[PreTrainedConfig], dict[str, Any]] = lambda config: {}
    # config.json fields that work with one value only.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    has_experts: Callable[[PreTrainedConfig, int], bool] = lambda config, layer: False


def _experts(config: PreTrainedConfig) -> dict[str, Any]:
    return {
        "num_moe_experts": config.num_local_experts,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": True,
    }


def _deepseek_v3(config: PreTrainedConfig) -> dict[str, Any]:
    return _experts(config) | {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_head_dim": config.qk_nope_head_dim,
        "qk_pos_emb_head_dim": config.qk_rope_head_dim,
        "v_head_dim": config.v_head_dim,
        "moe_shared_expert_intermediate_size": config.moe_intermediate_size * config.n_shared_experts or None,
        "moe_router_score_function": "sigmoid",
        "moe_router_num_groups": config.n_group,
        "moe_router_group_topk": config.topk_group,
        "moe_router_topk_scaling_factor": config.routed_scaling_factor,
    }


FAMILIES: Mapping[str, Family] = {
    "llama": Family(
        LlamaForCausalLM, {**_LAYER, **_qkv("weight")}, fixed={"attention_bias": False, "mlp_bias": False}
    ),
    "qwen2": Family(
        Qwen2ForCausalLM,
        {**_LAYER, **_qkv("weight"), **_qkv("bias")},
        settings=lambda config: {"add_qkv_bias": True},
        fixed={"use_sliding_window": False},
    ),
    "qwen3": Family(
        Qwen3ForCausalLM,
        {**_LAYER, **_qkv("weight"), **_QK_NORM},
        settings=lambda config: {"qk_layernorm": True},
        fixed={"attention_bias": False, "use_sliding_window": False},
    ),
    "qwen3_moe": Family(
        Qwen3MoeForCausalLM,
        {**_LAYER, **_qkv("weight"), **_QK_NORM, **_EXPERTS},
        settings=lambda config: {"qk_layernorm": True, **_experts(config)},
        fixed={"attention_bias": False, "use_sliding_window": False},
        has_experts=lambda config, layer: (
            layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
        ),
    ),
    "deepseek_v3": Family(
        DeepseekV3ForCausalLM,
        {
            **_LAYER,
            **_LATENT_ATTENTION,
            **_EXPERTS,
            **_mlp("mlp.shared_experts", "mlp.shared_experts"),
            "mlp.router.selection_bias": WeightMapping(("mlp.gate.e_score_correction_bias",), WHOLE),
        },
        settings=_deepseek_v3,
        fixed={
            "attention_bias": False,
            "rope_interleave": True,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
        },
        has_experts=lambda config, layer: layer >= config.first_k_dense_replace,
    ),
}
