"""A model's config.json, checked against what we can build, and the tensors that it implies."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import family_of, refuse_unsupported, text_fields
from mindspeed_rl_port.families.tensors import Stack

Shapes = Mapping[str, tuple[int, ...]]  # of tensors, by their published names
VALUE_HEAD = "score.weight"
MTP_LAYERS = "num_nextn_predict_layers"  # in a config.json. They are stored after the model's own layers


def read_architecture(fields: Mapping[str, Any], place: str) -> PreTrainedConfig:
    """Refuses, by name, a family or field that we would get wrong."""
    fields = copy.deepcopy(text_fields(fields))
    family = family_of(fields.get("model_type"), place)
    given, fields = fields, family.for_transformers(fields | {"model_type": family.model_type})
    model_type = fields["model_type"]
    refuse_unsupported(AutoConfig.for_model(model_type).to_dict() | given, place)  # defaults count too
    for name in ("model_type", "quantization_config", "auto_map"):  # we never run a repository's code
        fields.pop(name, None)
    fields |= family.fixed  # other readers have other defaults
    try:
        return AutoConfig.for_model(model_type, **fields)
    except Exception as error:  # transformers' validators raise several unrelated types
        raise UserError(f"{place}: transformers rejects this config: {error}") from error


def published_tensors(tensors: Mapping[str, Tensor], model_type: str) -> Iterator[tuple[str, Tensor]]:
    """Views of a transformers model's tensors under our names, which hold each expert apart."""
    for name, tensor in tensors.items():
        if stack := stack_of(name, family_of(model_type).stacks):
            for number, expert in enumerate(tensor):
                yield from unstacked(name, stack, number, expert).items()
        else:
            yield name, tensor


def stack_of(name: str, stacks: Mapping[str, Stack]) -> Stack | None:
    prefix, _, kind = name.rpartition(".")
    return stacks.get(kind) if prefix.endswith(".experts") else None


def unstacked(name: str, stack: Stack, number: int, expert: Tensor) -> dict[str, Tensor]:
    """Views of one expert's slice of the stack that has this name."""
    rows, count = expert.T if stack.transposed else expert, len(stack.parts)
    views = [rows[first::count] for first in range(count)] if stack.interleaved else rows.chunk(count)
    prefix = name.rpartition(".")[0]
    return {f"{prefix}.{number}.{part}": view for part, view in zip(stack.parts, views, strict=True)}


def layer_number(name: str) -> int:
    """Of a published tensor, or -1 for one outside the layers."""
    return int(name.split(".")[2]) if name.startswith("model.layers.") else -1


def tensor_shapes(config: PreTrainedConfig, value_head: bool) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        model = getattr(transformers, family_of(config.model_type).model_class)(copy.deepcopy(config))
    tensors = published_tensors(model.state_dict(), config.model_type)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors}
    if value_head or config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    if value_head:
        shapes[VALUE_HEAD] = (1, config.hidden_size)
    return {name: shape for name, shape in shapes.items() if 0 not in shape}
