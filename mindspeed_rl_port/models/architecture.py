"""A model's config.json, checked against what we can build, and the tensors that it implies."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import family_of

Shapes = Mapping[str, tuple[int, ...]]  # of tensors, by their published names
VALUE_HEAD = "score.weight"
_FIXED = {"hidden_act": "silu", "attention_dropout": 0.0, "partial_rotary_factor": 1.0}
# The other types change their frequencies with the length of the batch, so packing would change the result.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_architecture(fields: Mapping[str, Any], place: str) -> PreTrainedConfig:
    """Refuses, by name, a family or field that we would get wrong."""
    fields = copy.deepcopy(dict(fields))
    model_type = fields.pop("model_type", None)
    fixed = family_of(model_type, place).fixed
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    given = {**AutoConfig.for_model(model_type).to_dict(), **fields, **rope}  # a default can be at fault too
    problems = [
        f"{name}={given[name]!r} (only {value!r} works)"
        for name, value in {**_FIXED, **fixed}.items()
        if given.get(name, value) not in (value, None)
    ]
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in _ROPE_TYPES:
        problems.append(f"rope_type={rope_type!r} (only {', '.join(_ROPE_TYPES)} work)")
    quantization = fields.pop("quantization_config", None) or {}
    is_block_fp8 = quantization.get("quant_method") == "fp8" and quantization.get("weight_block_size")
    if quantization and not is_block_fp8:
        problems.append(f"quantization_config={quantization!r} (only block-wise fp8 is read)")
    if problems:
        raise UserError(f"{place}: unsupported in a {model_type} model: {'; '.join(problems)}.")
    # We run transformers' own classes, never a repository's code.
    fields.pop("auto_map", None)
    fields |= fixed  # other readers have other defaults
    try:
        return AutoConfig.for_model(model_type, **fields)
    except Exception as error:  # transformers' validators raise several unrelated types
        raise UserError(f"{place}: transformers rejects this config: {error}") from error


def published_tensors(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Views of a transformers model's tensors under the names in its files, which hold each expert apart."""
    for name, tensor in tensors.items():
        prefix, _, kind = name.rpartition(".")
        if not prefix.endswith(".experts"):
            yield name, tensor
            continue
        for number, expert in enumerate(tensor):
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{prefix}.{number}.{part}.weight", rows


def layer_number(name: str) -> int:
    """Of a published tensor, or -1 for one outside the layers."""
    return int(name.split(".")[2]) if name.startswith("model.layers.") else -1


def tensor_shapes(config: PreTrainedConfig, value_head: bool) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        model = getattr(transformers, family_of(config.model_type).model_class)(copy.deepcopy(config))
    shapes = {name: tuple(tensor.shape) for name, tensor in published_tensors(model.state_dict())}
    if value_head or config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    if value_head:
        shapes[VALUE_HEAD] = (1, config.hidden_size)
    return {name: shape for name, shape in shapes.items() if 0 not in shape}
