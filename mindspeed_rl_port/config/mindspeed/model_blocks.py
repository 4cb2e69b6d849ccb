"""Between a `model/` block and a config.json: stand in for one, or be compared with one."""

import re
from collections.abc import Iterator
from typing import Any

from mindspeed_rl_port.config.schema.block import ModelBlock
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.errors import fail_on, show
from mindspeed_rl_port.families import all_families, family_of_block, shape_of
from mindspeed_rl_port.families.shape import DELTA_KEYS, NEEDED, Fields, Shape

_REQUIRED = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "padded_vocab_size")

# Block key -> config.json field.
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
EVERY_FAMILY: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "swiglu": (True,),
    "position_embedding_type": ("rope",),
    "rope_scaling_type": tuple(_ROPE_FIELDS),
    "disable_bias_linear": (True,),
    "attention_bias": (False,),
    "moe_layer_freq": (1, -1),
}


def has_block(role: RoleConfig) -> bool:
    """Whether the role's keys describe a whole model."""
    return all(getattr(role.block, key) is not None for key in _REQUIRED)


def hf_config_from_block(role: RoleConfig) -> dict[str, Any] | None:
    """The config.json that the role's model block stands for, or None if it has no block."""
    block = role.block.model_dump()
    if block["hidden_size"] is None and block["num_attention_heads"] is None:
        return None
    family, noop = family_of_block(block), role.layout.noop_layers
    fail_on([f"Model block: {problem}" for problem in _inexpressible(block, family, noop)])
    kind, linear_bias = block["rope_scaling_type"] or "default", block["disable_bias_linear"] is False
    rope = {field: block[key] for key, field in _ROPE_FIELDS.get(kind, {}).items() if block[key] is not None}
    biases = {"attention_bias": bool(block["attention_bias"]) or linear_bias, "mlp_bias": linear_bias}
    return {
        "model_type": family.model_type,
        "num_hidden_layers": block["num_layers"] - len(set(noop)),
        "hidden_size": block["hidden_size"],
        "intermediate_size": block["ffn_hidden_size"],
        "num_attention_heads": block["num_attention_heads"],
        "vocab_size": block["padded_vocab_size"],
        "hidden_act": "silu",
        "rms_norm_eps": block["norm_epsilon"] or 1e-5,
        "initializer_range": role.init_method_std,
        "tie_word_embeddings": not block["untie_embeddings_and_output_weights"],
        "rope_parameters": {"rope_type": kind, "rope_theta": block["rotary_base"] or 10000.0, **rope},
        **{key: block[key] for key in ["max_position_embeddings"] if block[key]},
        **{field: value for field, value in biases.items() if field in family.fixed},
        **{field: None for field, value in family.fixed.items() if value is None},  # or a default applies
        **family.fields_of_block(block),
    }


def _inexpressible(block: Fields, family: type[Shape], noop: tuple[int, ...]) -> Iterator[str]:
    name, values = family.model_type, EVERY_FAMILY | family.block_values()
    # A bias that the family's config.json has a field for goes there, and is judged there.
    for field, key in (("attention_bias", "attention_bias"), ("mlp_bias", "disable_bias_linear")):
        if field in family.fixed:
            del values[key]
    rope_keys = _ROPE_FIELDS.get(block["rope_scaling_type"], {})
    required = [*_REQUIRED, *(key for key in rope_keys if key not in _OPTIONAL_ROPE_KEYS)]
    required += [key for key in block if values.get(key) == NEEDED]
    if missing := [key for key in required if block[key] is None]:
        yield f"a {name} model also needs {', '.join(missing)}."
    for key, allowed in values.items():
        implied = key == "position_embedding_type" and block["use_rotary_position_embeddings"]
        if allowed != NEEDED and block[key] not in (None, *allowed) and not implied:
            options = " or ".join(map(show, allowed))
            yield f"{key}={show(block[key])} is not supported in a {name} model. Use {options}."
    # MindSpeed-LLM's specs are named loosely, so a model_type's first word will do.
    words = [re.split("[^a-z]", model_type)[0] for model_type in all_families()]
    if block["spec"] and not any(word in block["spec"][0].lower() for word in words):
        yield f"spec={show(block['spec'])} is not supported. The families are {', '.join(all_families())}."
    if block["num_layers"] and block["num_layers"] <= len(set(noop)):
        yield f"num_layers={block['num_layers']} counts noop_layers={show(noop)}, so none is left."
    yield from family.block_problems(block)


def compare_with_block(role: RoleConfig, hf_config: Fields) -> list[str]:
    """Warnings for the keys that config.json overrules. Raises if they describe tensors of other shapes."""
    block, stated, shape = role.block, role.block.model_dump(), shape_of(hf_config)
    if block.group_query_attention is False:
        stated["num_query_groups"] = block.num_attention_heads
    if block.first_k_dense_replace is not None:
        stated["first_k_dense_replace"] = max(block.first_k_dense_replace, 0)

    def differences(actual: dict[str, Any]) -> list[str]:
        return [
            f"{key}={show(stated[key])} in the config, but the model's config.json gives {show(value)}"
            for key, value in actual.items()
            if stated[key] is not None and value is not None and stated[key] != value
        ]

    advice = "Select the block of this model, or remove `model`."
    fail_on([f"{text}. {advice}" for text in differences(_built_shapes(shape, role.layout.noop_layers))])
    return [f"{text}, which is used." for text in differences(_other_settings(shape, block))]


def _built_shapes(shape: Shape, noop: tuple[int, ...]) -> dict[str, Any]:
    sizes = {
        "num_layers": shape.layers + len(set(noop)),
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "ffn_hidden_size": shape.dense_ffn or None,
        "num_experts": shape.experts,
        **shape.attention_sizes(),
    }
    if shape.delta:
        sizes |= dict(zip(DELTA_KEYS, shape.delta, strict=False))
        sizes["full_attention_interval"] = (*shape.kinds, "full").index("full") + 1
    if shape.experts:
        sizes["moe_ffn_hidden_size"] = shape.expert_ffn
        sizes["n_shared_experts"] = shape.shared_experts
        sizes["first_k_dense_replace"] = shape.dense_layers
    return sizes


def _other_settings(shape: Shape, block: ModelBlock) -> dict[str, Any]:
    hf_config = shape.fields
    # Files written before transformers 5 hold rope_theta and rope_scaling instead.
    rope = hf_config.get("rope_parameters") or hf_config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    vocabulary = hf_config.get("vocab_size") or 0
    return {
        "padded_vocab_size": vocabulary if (block.padded_vocab_size or 0) < vocabulary else None,
        "ffn_hidden_size": hf_config.get("intermediate_size"),
        "untie_embeddings_and_output_weights": not hf_config.get("tie_word_embeddings"),
        "add_qkv_bias": shape.qkv_bias or bool(hf_config.get("attention_bias")),
        "attention_bias": hf_config.get("attention_bias"),
        "disable_bias_linear": not hf_config.get("mlp_bias"),
        "qk_layernorm": shape.qk_norm,
        "normalization": "RMSNorm",
        "swiglu": True,
        "norm_epsilon": hf_config.get("rms_norm_eps"),
        "position_embedding_type": None if block.use_rotary_position_embeddings else "rope",
        "max_position_embeddings": hf_config.get("max_position_embeddings"),
        "rotary_base": rope.get("rope_theta") or hf_config.get("rope_theta"),
        "rope_scaling_type": rope_type,
        **{key: rope.get(field) for key, field in _ROPE_FIELDS.get(rope_type, {}).items()},
        "moe_router_topk": hf_config.get("num_experts_per_tok"),
        "norm_topk_prob": hf_config.get("norm_topk_prob"),
        "moe_router_score_function": shape.score_function,
        "moe_router_enable_expert_bias": shape.score_function == "sigmoid",
        "moe_router_num_groups": hf_config.get("n_group"),
        "moe_router_group_topk": hf_config.get("topk_group"),
        "moe_router_topk_scaling_factor": hf_config.get("routed_scaling_factor"),
    }
