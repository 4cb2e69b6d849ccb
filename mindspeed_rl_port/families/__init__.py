"""The model families: every class in this folder that states a model_type. None of it imports torch."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families.shape import Fields, Shape, rope_fields

# MindSpeed-RL's model blocks name no family. The first of these keys that is set implies one.
_IMPLIED = {
    "multi_latent_attention": "deepseek_v3",
    "num_experts": "qwen3_moe",
    "qk_layernorm": "qwen3",
    "add_qkv_bias": "qwen2",
}
_FIXED = {"hidden_act": "silu", "attention_dropout": 0.0}
# Fields beside a text_config: those that beat its own, and those that fill its gaps.
_OF_THE_WHOLE = ("tie_word_embeddings", "quantization_config")
_OF_EITHER = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")
# The other types change their frequencies with the length of the batch, so packing would change the result.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@cache
def all_families() -> Mapping[str, type[Shape]]:
    modules = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
    classes = [item for module in modules for item in vars(module).values() if isinstance(item, type)]
    return {family.model_type: family for family in classes if "model_type" in vars(family)}  # type: ignore[attr-defined]


def _nested_families() -> Mapping[str, type[Shape]]:
    return {family.nested_in: family for family in all_families().values() if family.nested_in}


def text_fields(fields: Fields) -> dict[str, Any]:
    """A config.json as that of its text model. Any other stays as it is."""
    family, text = _nested_families().get(str(fields.get("model_type"))), fields.get("text_config")
    if not (family and isinstance(text, Mapping)):
        return dict(fields)
    outer = {name: fields[name] for name in _OF_THE_WHOLE if fields.get(name) is not None}
    spare = {name: fields[name] for name in _OF_EITHER if text.get(name) is None and name in fields}
    return {**text, **spare, **outer, "model_type": family.model_type}


def family_of(model_type: object, place: str = "config.json") -> type[Shape]:
    families = {**all_families(), **_nested_families()}
    if family := families.get(str(model_type)):
        return family
    choices = ", ".join(sorted(families))
    raise UserError(f"{place}: model_type {model_type!r} is not supported. Use one of {choices}.")


def is_unknown_to_transformers(fields: Fields) -> bool:
    """Whether this is a config.json of a family that transformers builds under another model_type."""
    family = all_families().get(str(fields.get("model_type")))
    return family is not None and family.for_transformers(fields)["model_type"] != family.model_type


def refuse_unsupported(fields: Fields, place: str) -> None:
    """Names a family, or the fields of a config.json, that we would get wrong."""
    family = family_of(fields.get("model_type"), place)
    rope = rope_fields(fields)
    given = {**fields, **rope}
    whole_heads = {} if family.partial_rotary else {"partial_rotary_factor": 1.0}
    problems = [
        f"{name}={given[name]!r} (only {value!r} works)"
        for name, value in {**_FIXED, **whole_heads, **family.fixed}.items()
        if given.get(name, value) not in (value, None)
    ]
    problems += family.field_problems(fields)
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in _ROPE_TYPES:
        problems.append(f"rope_type={rope_type!r} (only {', '.join(_ROPE_TYPES)} work)")
    quantization = fields.get("quantization_config") or {}
    is_block_fp8 = quantization.get("quant_method") == "fp8" and quantization.get("weight_block_size")
    is_mxfp4 = quantization.get("quant_method") == "mxfp4" and family.reads_mxfp4
    if quantization and not (is_block_fp8 or is_mxfp4):
        readable = "MXFP4 or " * family.reads_mxfp4 + "block-wise fp8"
        kind = ", ".join(str(quantization[key]) for key in ("quant_method", "format") if key in quantization)
        problems.append(
            f"quantization_config of the kind {kind or 'unnamed'} (only {readable} is read, so load the "
            "model's release in bf16, or a copy converted to that)"
        )
    if problems:
        raise UserError(f"{place}: unsupported in a {family.model_type} model: {'; '.join(problems)}.")


def family_of_block(block: Fields) -> type[Shape]:
    """Any other family is chosen by its model_type in `spec`."""
    named = all_families().keys() & set(block["spec"] or ()) - {*_IMPLIED.values(), "llama"}
    return family_of([*named, *(name for key, name in _IMPLIED.items() if block[key]), "llama"][0])


def shape_of(fields: Fields) -> Shape:
    return family_of(fields.get("model_type"))(text_fields(fields))
