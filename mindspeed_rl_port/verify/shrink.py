"""Smaller versions of a model and its layout."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from mindspeed_rl_port.config.pipeline import layers_per_chunk
from mindspeed_rl_port.config.rules.layout import CHUNK, CP, EP, PP, TP
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.families import family_of, shape_of
from mindspeed_rl_port.models.architecture import read_architecture

MOST_TINY_RANKS = 16
SLOW_DECAY = 0.01  # about the share of its state that a head loses with each token


def tiny_architecture(fields: Mapping[str, Any], role: RoleConfig) -> dict[str, Any]:
    """The same family, heads, experts and RoPE, with every width as small as the layout allows."""
    shape = shape_of(fields)
    sizes = {"hidden_size": shape.heads * math.ceil(32 / shape.heads), "vocab_size": 101}
    sizes |= shape.tiny(role.layout.tensor_model_parallel_size)
    if fields.get("pad_token_id") is not None:
        sizes["pad_token_id"] = 0
    unused = dict.fromkeys(("bos_token_id", "eos_token_id", "quantization_config"))
    return {**fields, **sizes, **unused}


def with_layers(
    fields: Mapping[str, Any], role: RoleConfig, layers: int
) -> tuple[dict[str, Any], RoleConfig]:
    """The model's first layers, spread over the same number of pipeline chunks."""
    if layers >= fields["num_hidden_layers"]:
        return dict(fields), role
    chunks = len(layers_per_chunk(role, fields["num_hidden_layers"]))
    per_chunk = math.ceil(layers / chunks)
    short_chunks = range(layers % chunks or chunks, chunks)
    layout = {
        "num_layer_list": None,
        "noop_layers": tuple(per_chunk * (chunk + 1) - 1 for chunk in short_chunks),
        CHUNK: role.value_of(CHUNK) and per_chunk,
    }
    types = {"layer_types": fields["layer_types"][:layers]} if fields.get("layer_types") else {}
    return {**fields, **types, "num_hidden_layers": layers}, role.with_keys(**layout)


def with_few_ranks(role: RoleConfig) -> RoleConfig:
    """Drops replicas beyond two. If that is not enough, cuts each degree in turn, but switches none off."""
    for key in ("", PP, EP, TP, CP):
        if role.layout.num_ranks <= MOST_TINY_RANKS:
            break
        replicas = min(role.layout.data_parallel_size, 2)
        if key:
            size = role.value_of(key)
            unit = role.layout.ulysses_size if key == CP and role.layout.ring_size > 1 else 1
            smallest = next((n for n in range(2 * unit, size, unit) if size % n == 0), size)
            role = role.with_keys(**{key: smallest}, num_layer_list=None)
        replica, experts = role.layout.ranks_per_replica, math.prod(map(role.value_of, (TP, EP, PP)))
        role = role.with_keys(num_ranks=max(math.lcm(replica, experts), replicas * replica))
    return role


def save_random_model(
    fields: Mapping[str, Any], folder: Path, seed: int = 0, kind: Any = AutoModelForCausalLM
) -> None:
    """Written by transformers. Norms and biases are random too, and activations are of order one."""
    model = kind.from_config(read_architecture(fields, "the tiny model"), dtype=torch.float32)
    starts_at_one = family_of(model.config.model_type).starts_at_one
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        fan_in = tensor.shape[-1] or 1
        tensor.copy_(noise / math.sqrt(fan_in) if tensor.ndim > 1 else 0.2 * noise + starts_at_one(name))
        if name.endswith(".A_log"):  # a delta net that forgot within a few tokens would hide a leaked state
            tensor.copy_(noise + math.log(SLOW_DECAY))
    model.save_pretrained(folder)
