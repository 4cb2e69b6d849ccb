"""`msrl plan`: what a run needs of each device, and whether that fits. Imports no torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindspeed_rl_port.config.hardware import CHOICES, GIB, KNOWN, Hardware, find_hardware
from mindspeed_rl_port.config.mindspeed.model_blocks import has_block, hf_config_from_block
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES, RoleConfig
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.memory.disk import disk_needs
from mindspeed_rl_port.memory.estimate import Estimate, device_count, estimate, gib, verdict
from mindspeed_rl_port.memory.proposals import MOST_RANKS, cached_samples, propose, wanted_samples
from mindspeed_rl_port.memory.traffic import rollout_across_nodes, training_across_nodes

_COLUMNS = {
    "param": "weights",
    "grad": "gradients",
    "optimizer": "optimizer",
    "activations": "activations",
    "sampler": "sampler",
    "communicators": "buffers",
}


def run(config: Config) -> int:
    hardware = find_hardware(config.run.hardware)
    if config.run.hardware and not hardware:
        raise UserError(f"megatron_training.hardware={config.run.hardware}: use {CHOICES}.")
    architectures = architectures_of(config)
    validate(config, architectures)
    shapes = {name: shape_of(fields) for name, fields in architectures.items()}
    found = estimate(config, shapes, hardware)
    _print_estimate(config, found, hardware)
    _print_speed_limits(config, shapes, found, hardware)
    print(f"Disk: {disk_needs(config, shapes)}.")
    print(f"\n{verdict(config, shapes).removesuffix(' `msrl plan` proposes layouts.')}")
    if hardware is None:
        fitting = [kind.name for kind in KNOWN if not estimate(config, shapes, kind).problems(kind)]
        print(f"It fits: {', '.join(fitting) or 'none'}. Set megatron_training.hardware to {CHOICES}.")
    elif found.problems(hardware):
        _print_proposals(config, shapes, hardware)
        return 1
    return 0


def architectures_of(config: Config) -> dict[str, dict[str, Any]]:
    return {name: _architecture(name, role, config) for name, role in config.roles.items()}


def _architecture(name: str, role: RoleConfig, config: Config) -> dict[str, Any]:
    if has_block(role) and (fields := hf_config_from_block(role)):
        return fields
    if name != "actor" and role.load == config.actor.load:
        return _architecture("actor", config.actor, config)
    fix = f"Select a model block in {ROLES[name].section}.model, or give a Hugging Face model in load."
    folders = [
        Path(place).expanduser() for place in (role.load, f"{role.load}/hf", role.tokenizer_name_or_path)
    ]
    file = next((f / "config.json" for f in folders if role.load and (f / "config.json").is_file()), None)
    try:
        if file is None:
            from mindspeed_rl_port.data import hub  # its client is slow to import

            file = hub.download(role.load, "model", ["config.json"]) / "config.json"
        fields = dict(json.loads(file.read_bytes()))
        shape = shape_of(fields)
    except Exception as error:  # the hub's, the system's, and whatever a file of another shape raises
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot read the sizes of the {name}, {role.load or 'unset'} ({cause}). {fix}"
        ) from error
    if not (shape.layers and shape.hidden and shape.heads and shape.vocabulary):
        raise UserError(f"{file} does not describe a language model. {fix}")
    return fields


def _print_estimate(config: Config, found: Estimate, hardware: Hardware | None) -> None:
    devices = device_count(config)
    print(f"\nGiB on the fullest of {devices} device(s), at {config.max_sample_tokens:,} tokens a sample")
    print(f"  {'':<10}" + "".join(f"{title:>12}" for title in (*_COLUMNS.values(), "total")))
    for phase, usage in found.phases.items():
        sizes = (*(usage.get(part) for part in _COLUMNS), found.total(phase))
        print(f"  {phase:<10}" + "".join(f"{size / GIB:12.1f}" if size else f"{'-':>12}" for size in sizes))
    on_node = min(devices, hardware.per_node if hardware else 8)
    print(f"Host memory for offloaded state: {gib(found.host * on_node)} on a node with {on_node} device(s).")


def _print_speed_limits(
    config: Config, shapes: Mapping[str, Shape], found: Estimate, hardware: Hardware | None
) -> None:
    """What can make a run that fits slow: a small rollout cache, and traffic across nodes."""
    per_node = hardware.per_node if hardware else 8
    across = [
        exchange
        for name, role in config.roles.items()
        for exchange in training_across_nodes(role, shapes[name], per_node)
    ]
    if (sampler := found.sampler) and sampler.is_vllm:
        across += rollout_across_nodes(config, per_node)
        samples = cached_samples(sampler, found.sampler_share)
        cache = f", and its cache holds {samples:,} of the longest samples" if samples > 0 else ""
        few = (
            " That is few: long answers will wait for room."
            if 0 < samples < wanted_samples(config) / 2
            else ""
        )
        print(f"vLLM's weights take {gib(sampler.weights)} a device{cache}.{few}")
    if device_count(config) > per_node:
        print(f"Traffic across nodes in every layer: {', '.join(dict.fromkeys(across)) or 'none'}.")


def _print_proposals(config: Config, shapes: Mapping[str, Shape], hardware: Hardware) -> None:
    proposals = propose(config, shapes, hardware)
    for _, changed, found, overrides in proposals:
        print(
            f"\nThis fits {device_count(changed)} device(s), with {gib(found.total('update'))} in the update."
        )
        _print_speed_limits(changed, shapes, found, hardware)
        print(" \\\n".join(f"  {override}" for override in overrides))
    if not proposals:
        print(f"\nNo layout on up to {MOST_RANKS:,} devices fits. Lower the lengths or the token budgets.")
