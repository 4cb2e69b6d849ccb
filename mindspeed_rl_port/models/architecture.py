"""A model's config.json, checked against what we can build, and the tensors that it implies."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import family_of, refuse_unsupported

Shapes = Mapping[str, tuple[int, ...]]  # of tensors, by their published names
VALUE_HEAD = "score.weight"


def read_architecture(fields: Mapping[str, Any], place: str) -> PreTrainedConfig:
    """Refuses, by name, a family or field that we would get wrong."""
    fields = copy.deepcopy(dict(fields))
    family = family_of(fields.get("model_type"), place)
    model_type = family.model_type
    refuse_unsupported(AutoConfig.for_model(model_type).to_dict() | fields, place)  # defaults count too
    for name in ("model_type", "quantization_config", "auto_map"):  # we never run a repository's code
        fields.pop(name, None)
    fields |= family.fixed  # other readers have other defaults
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
