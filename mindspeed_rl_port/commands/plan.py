"""`msrl plan`: what a run needs of each device, and whether that fits. Imports no torch."""

from collections.abc import Mapping

from mindspeed_rl_port.config.hardware import CHOICES, GIB, KNOWN, Hardware, find_hardware
from mindspeed_rl_port.config.mindspeed.model_blocks import has_block
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.memory.disk import disk_needs, in_flight_bytes
from mindspeed_rl_port.memory.estimate import Estimate, device_count, estimate, gib, trainer_devices, verdict
from mindspeed_rl_port.memory.proposals import MOST_RANKS, cached_samples, propose, wanted_samples
from mindspeed_rl_port.memory.traffic import rollout_across_nodes, training_across_nodes
from mindspeed_rl_port.memory.weights import count_adapters, count_weights, sent_adapter_bytes
from mindspeed_rl_port.run.architectures import architectures_of, config_file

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
    if config.actor.load and has_block(config.actor) and not config_file(config.actor):
        print(f"The sizes are the model block's. Training checks that {config.actor.load} has them.")
    shapes = {name: shape_of(fields) for name, fields in architectures.items()}
    found = estimate(config, shapes, hardware)
    per_node = hardware.per_node if hardware else 8
    _print_estimate(config, found, per_node)
    _print_speed_limits(config, shapes, found, per_node)
    _print_adapters(config, shapes)
    print(f"Disk: {disk_needs(config, shapes)}.")
    if in_flight := in_flight_bytes(config):
        print(f"Of a checkpoint, up to {gib(in_flight)} is for the groups in flight.")
    print(f"\n{verdict(config, shapes).removesuffix(' `msrl plan` proposes layouts.')}")
    if hardware is None:
        fitting = [kind.name for kind in KNOWN if not estimate(config, shapes, kind).problems(kind)]
        print(f"It fits: {', '.join(fitting) or 'none'}. Set megatron_training.hardware to {CHOICES}.")
    elif found.problems(hardware):
        _print_proposals(config, shapes, hardware)
        return 1
    return 0


def _print_estimate(config: Config, found: Estimate, per_node: int) -> None:
    devices, apart = trainer_devices(config), config.separate_devices
    whose = "the trainer's " if apart else ""
    print(
        f"\nGiB on the fullest of {whose}{devices} device(s), at {config.max_sample_tokens:,} tokens a sample"
    )
    print(f"  {'':<10}" + "".join(f"{title:>12}" for title in (*_COLUMNS.values(), "total")))
    for phase in found.phases:
        if not (apart and phase == "rollout"):
            _print_phase(found, phase)
    if apart:
        print(f"GiB on each of rollout's {apart} device(s), for {config.most_groups_in_flight:,} groups")
        _print_phase(found, "rollout")
    on_node = min(devices, per_node)
    print(f"Host memory for offloaded state: {gib(found.host * on_node)} on a node with {on_node} device(s).")
    if saving := found.saving * on_node:
        print(f"While a checkpoint is written: {gib(saving)} more, or none with async_save=false.")


def _print_phase(found: Estimate, phase: str) -> None:
    sizes = (*(found.phases[phase].get(part) for part in _COLUMNS), found.total(phase))
    print(f"  {phase:<10}" + "".join(f"{size / GIB:12.1f}" if size else f"{'-':>12}" for size in sizes))


def _print_adapters(config: Config, shapes: Mapping[str, Shape]) -> None:
    for name, role in config.roles.items():
        if role.has_adapters:
            shape, layers = shapes[name], range(shapes[name].layers)
            trained = count_adapters(shape, role.lora, layers).total
            share = trained / count_weights(shape, layers, 1 if shape.tied else 2).total
            print(
                f"LoRA trains {trained / 1e6:,.1f} million weights of the {name}, {share:.2%} of its base's."
            )
    if config.on_policy and config.actor.has_adapters:
        sent = gib(sent_adapter_bytes(shapes["actor"], config.actor))
        print(f"The sampler keeps its base, so each sync after the first sends {sent}.")


def _print_speed_limits(config: Config, shapes: Mapping[str, Shape], found: Estimate, per_node: int) -> None:
    """What can make a run that fits slow: a small rollout cache, and traffic across nodes."""
    across: list[str] = []
    for name, role in config.roles.items():
        across += training_across_nodes(role, shapes[name], per_node)
    if (sampler := found.sampler) and sampler.is_vllm:
        across += rollout_across_nodes(config, per_node)
        samples = cached_samples(sampler, found.sampler_share)
        cache = f", and its cache holds {samples:,} of the longest samples" if samples > 0 else ""
        is_few = 0 < samples < wanted_samples(config) / 2
        few = " That is few: long answers will wait for room." if is_few else ""
        print(f"vLLM's weights take {gib(sampler.weights)} a device{cache}.{few}")
    if device_count(config) > per_node:
        print(f"Traffic across nodes in every layer: {', '.join(dict.fromkeys(across)) or 'none'}.")


def _print_proposals(config: Config, shapes: Mapping[str, Shape], hardware: Hardware) -> None:
    proposals = propose(config, shapes, hardware)
    for _, changed, found, overrides in proposals:
        update = gib(found.total("update"))
        pool = f" and {changed.separate_devices} for rollout" if changed.separate_devices else ""
        print(f"\nThis fits {trainer_devices(changed)} device(s){pool}, with {update} in the update.")
        _print_speed_limits(changed, shapes, found, hardware.per_node)
        print(" \\\n".join(f"  {override}" for override in overrides))
    if not proposals:
        print(f"\nNo layout on up to {MOST_RANKS:,} devices fits. Lower the lengths or the token budgets.")
