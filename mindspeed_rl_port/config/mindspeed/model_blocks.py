"""Between a `model/` block and a config.json: stand in for one, or be compared with one."""

from collections.abc import Iterator, Mapping
from typing import Any

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.config.sections import fail_on, show
from mindspeed_rl_port.config.shape import shape_of

_REQUIRED = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "padded_vocab_size")
_FAMILY_NAMES = ("llama", "qwen", "deepseek")

# Block key -> config.json field.
_LATENT_SIZES = {
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}
_ROPE_FIELDS = {
    "yarn": {
        "rope_scaling_factor": "factor",
        "rope_scaling_original_max_position_embeddings": "original_max_position_embeddings",
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
        "rope_scaling_mscale": "mscale",
        "rope_scaling_mscale_all_dim": "mscale_all_dim",
    },
    "llama3": {
        "rope_scaling_factor": "factor",
        "original_max_position_embeddings": "original_max_position_embeddings",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
    },
}
_OPTIONAL_ROPE_KEYS = ("beta_fast", "beta_slow", "rope_scaling_mscale", "rope_scaling_mscale_all_dim")

# Block key -> the values that a family can express. Leaving the key out always works.
_EVERY_FAMILY: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "swiglu": (True,),
    "position_embedding_type": ("rope",),
    "rope_scaling_type": tuple(_ROPE_FIELDS),
    "disable_bias_linear": (True,),
    "add_qkv_bias": (False,),
    "moe_layer_freq": (1, -1),
}
_FAMILY_VALUES: dict[str, dict[str, tuple[Any, ...]]] = {
    "llama": {"disable_bias_linear": (True, False)},
    "qwen2": {"add_qkv_bias": (True,), "attention_bias": (False,)},
    "qwen3": {},
    "qwen3_moe": {
        "qk_layernorm": (True,),
        "n_shared_experts": (0,),
        "moe_router_score_function": ("softmax",),
        "moe_router_enable_expert_bias": (False,),
        "moe_router_num_groups": (1,),
        "moe_router_topk_scaling_factor": (1,),
    },
    "deepseek_v3": {
        "qk_layernorm": (True,),
        "moe_router_score_function": ("sigmoid",),
        "moe_router_enable_expert_bias": (True,),
    },
}


def has_block(role: RoleConfig) -> bool:
    """Whether the role's keys describe a whole model."""
    return all(getattr(role.block, key) is not None for key in _REQUIRED)


def hf_config_from_block(role: RoleConfig) -> dict[str, Any] | None:
    """The config.json that the role's model block stands for, or None if it has no block."""
    if role.block.hidden_size is None and role.block.num_attention_heads is None:
        return None
    family = _family(role)
    fail_on([f"Model block: {problem}" for problem in _inexpressible(role, family)])
    assert role.block.num_layers and role.block.hidden_size and role.block.num_attention_heads
    grouped = role.block.group_query_attention is not False and family != "deepseek_v3"
    hf_config = {
        "model_type": family,
        "num_hidden_layers": role.block.num_layers - len(set(role.layout.noop_layers)),
        "hidden_size": role.block.hidden_size,
        "intermediate_size": role.block.ffn_hidden_size,
        "num_attention_heads": role.block.num_attention_heads,
        "num_key_value_heads": (grouped and role.block.num_query_groups) or role.block.num_attention_heads,
        "vocab_size": role.block.padded_vocab_size,
        "hidden_act": "silu",
        "rms_norm_eps": role.block.norm_epsilon or 1e-5,
        "initializer_range": role.init_method_std,
        "tie_word_embeddings": not role.block.untie_embeddings_and_output_weights,
        "rope_parameters": _rope_parameters(role),
    }
    if role.block.max_position_embeddings:
        hf_config["max_position_embeddings"] = role.block.max_position_embeddings
    if family != "deepseek_v3":
        hf_config["head_dim"] = (
            role.block.kv_channels or role.block.hidden_size // role.block.num_attention_heads
        )
    if family != "qwen2":
        hf_config["attention_bias"] = (
            bool(role.block.attention_bias) or role.block.disable_bias_linear is False
        )
    if family == "llama":
        hf_config["mlp_bias"] = role.block.disable_bias_linear is False
    return hf_config | _expert_fields(role, family)


def _family(role: RoleConfig) -> str:
    if role.block.multi_latent_attention:
        return "deepseek_v3"
    if role.block.num_experts:
        return "qwen3_moe"
    if role.block.qk_layernorm:
        return "qwen3"
    return "qwen2" if role.block.add_qkv_bias else "llama"


def _inexpressible(role: RoleConfig, family: str) -> Iterator[str]:
    rope_keys = _ROPE_FIELDS.get(role.block.rope_scaling_type or "", {})
    required = [*_REQUIRED, *(key for key in rope_keys if key not in _OPTIONAL_ROPE_KEYS)]
    if family == "deepseek_v3":
        required += [*_LATENT_SIZES, "num_experts"]
    if missing := [key for key in required if getattr(role.block, key) is None]:
        yield f"a {family} model also needs {', '.join(missing)}."
    for key, allowed in (_EVERY_FAMILY | _FAMILY_VALUES[family]).items():
        value = getattr(role.block, key)
        implied = key == "position_embedding_type" and role.block.use_rotary_position_embeddings
        if value is not None and value not in allowed and not implied:
            options = " or ".join(map(show, allowed))
            yield f"{key}={show(value)} is not supported in a {family} model. Use {options}."
    if role.block.spec and not any(name in role.block.spec[0].lower() for name in _FAMILY_NAMES):
        yield f"spec={show(role.block.spec)} is not supported. The families are Llama, Qwen and DeepSeek-V3."
    if role.block.num_layers and role.block.num_layers <= len(set(role.layout.noop_layers)):
        noop = show(role.layout.noop_layers)
        yield f"num_layers={role.block.num_layers} counts noop_layers={noop}, so none is left."
    if family == "llama" and (role.block.hidden_size or 0) % (role.block.num_attention_heads or 1):
        yield (
            f"hidden_size={role.block.hidden_size} must be a multiple of "
            f"num_attention_heads={role.block.num_attention_heads} in a llama model."
        )


def _rope_parameters(role: RoleConfig) -> dict[str, Any]:
    kind = role.block.rope_scaling_type or "default"
    fields = {field: getattr(role.block, key) for key, field in _ROPE_FIELDS.get(kind, {}).items()}
    stated = {field: value for field, value in fields.items() if value is not None}
    return {"rope_type": kind, "rope_theta": role.block.rotary_base or 10000.0, **stated}


def _expert_fields(role: RoleConfig, family: str) -> dict[str, Any]:
    if not role.block.num_experts:
        return {}
    dense_layers = max(role.block.first_k_dense_replace or 0, 0)
    common = {
        "moe_intermediate_size": role.block.moe_ffn_hidden_size or role.block.ffn_hidden_size,
        "num_experts_per_tok": role.block.moe_router_topk or 2,
        "norm_topk_prob": bool(role.block.norm_topk_prob),
    }
    if family == "qwen3_moe":
        return common | {"num_experts": role.block.num_experts, "mlp_only_layers": list(range(dense_layers))}
    return common | {
        "n_routed_experts": role.block.num_experts,
        "n_shared_experts": role.block.n_shared_experts or 0,
        "first_k_dense_replace": dense_layers,
        "n_group": role.block.moe_router_num_groups or 1,
        "topk_group": role.block.moe_router_group_topk or role.block.moe_router_num_groups or 1,
        "routed_scaling_factor": role.block.moe_router_topk_scaling_factor or 1.0,
        "q_lora_rank": role.block.q_lora_rank,
        **{field: getattr(role.block, key) for key, field in _LATENT_SIZES.items()},
    }


def compare_with_block(role: RoleConfig, hf_config: Mapping[str, Any]) -> list[str]:
    """Warnings for the keys that config.json overrules. Raises if they describe tensors of other shapes."""
    stated = role.block.model_dump()
    if role.block.group_query_attention is False:
        stated["num_query_groups"] = role.block.num_attention_heads
    if role.block.first_k_dense_replace is not None:
        stated["first_k_dense_replace"] = max(role.block.first_k_dense_replace, 0)

    def differences(actual: dict[str, Any]) -> list[str]:
        return [
            f"{key}={show(stated[key])} in the config, but the model's config.json gives {show(value)}"
            for key, value in actual.items()
            if stated[key] is not None and value is not None and stated[key] != value
        ]

    advice = "Select the block of this model, or remove `model`."
    fail_on([f"{text}. {advice}" for text in differences(_built_shapes(role, hf_config))])
    return [f"{text}, which is used." for text in differences(_other_settings(role, hf_config))]


def _built_shapes(role: RoleConfig, hf_config: Mapping[str, Any]) -> dict[str, Any]:
    shape = shape_of(hf_config)
    sizes = {
        "num_layers": shape.layers + len(set(role.layout.noop_layers)),
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "ffn_hidden_size": shape.dense_ffn or None,
        "multi_latent_attention": shape.latent_attention,
        "num_experts": shape.experts,
    }
    if shape.latent_attention:
        sizes |= {key: hf_config.get(field) for key, field in _LATENT_SIZES.items()}
        sizes["q_lora_rank"] = hf_config.get("q_lora_rank") or 0
    else:
        sizes |= {"num_query_groups": shape.kv_heads, "kv_channels": shape.head_dim}
    if shape.experts:
        sizes["moe_ffn_hidden_size"] = shape.expert_ffn
        sizes["n_shared_experts"] = shape.shared_experts
        sizes["first_k_dense_replace"] = shape.dense_layers
    return sizes


def _other_settings(role: RoleConfig, hf_config: Mapping[str, Any]) -> dict[str, Any]:
    family = hf_config.get("model_type")
    # Files written before transformers 5 hold rope_theta and rope_scaling instead.
    rope = hf_config.get("rope_parameters") or hf_config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    vocabulary = hf_config.get("vocab_size") or 0
    return {
        "padded_vocab_size": vocabulary if (role.block.padded_vocab_size or 0) < vocabulary else None,
        "ffn_hidden_size": hf_config.get("intermediate_size"),
        "untie_embeddings_and_output_weights": not hf_config.get("tie_word_embeddings"),
        "add_qkv_bias": family == "qwen2" or bool(hf_config.get("attention_bias")),
        "attention_bias": hf_config.get("attention_bias"),
        "disable_bias_linear": not hf_config.get("mlp_bias"),
        "qk_layernorm": family not in ("llama", "qwen2"),
        "normalization": "RMSNorm",
        "swiglu": True,
        "norm_epsilon": hf_config.get("rms_norm_eps"),
        "position_embedding_type": None if role.block.use_rotary_position_embeddings else "rope",
        "max_position_embeddings": hf_config.get("max_position_embeddings"),
        "rotary_base": rope.get("rope_theta") or hf_config.get("rope_theta"),
        "rope_scaling_type": rope_type,
        **{key: rope.get(field) for key, field in _ROPE_FIELDS.get(rope_type, {}).items()},
        "moe_router_topk": hf_config.get("num_experts_per_tok"),
        "norm_topk_prob": hf_config.get("norm_topk_prob"),
        "moe_router_score_function": "sigmoid" if family == "deepseek_v3" else "softmax",
        "moe_router_enable_expert_bias": family == "deepseek_v3",
        "moe_router_num_groups": hf_config.get("n_group"),
        "moe_router_group_topk": hf_config.get("topk_group"),
        "moe_router_topk_scaling_factor": hf_config.get("routed_scaling_factor"),
    }
