"""The disk space that a run's checkpoints and its export take."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.families.lora import adapter_shapes
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.memory.estimate import gib
from mindspeed_rl_port.memory.weights import (
    FP32,
    count_adapters,
    count_weights,
    sent_adapter_bytes,
    value_bytes,
)

_BLOCK_BYTES = 1820  # a block's zip records, and its entry in the metadata
_TOKEN_BYTES = 75  # of tokenizer.json, for each token
_SAMPLED_BYTES = 12  # of a token in flight: its id, its log-prob and its version
_MODEL_CONFIG_BYTES, _RUN_CONFIG_BYTES = 2000, 5000


class DiskNeeds(NamedTuple):
    """Bytes. The logs are left out."""

    checkpoint: float
    export: float
    kept: int  # the most checkpoints that are left at the end
    at_once: int  # the most during a save, since the oldest goes only when the newest is whole

    @property
    def peak(self) -> float:
        return max(self.at_once * self.checkpoint, self.kept * self.checkpoint + self.export)

    def __str__(self) -> str:
        return (
            f"up to {gib(self.peak)}, for {self.at_once} checkpoint(s) of {gib(self.checkpoint)} at once, "
            f"or {self.kept} and an export of {gib(self.export)}"
        )


def disk_needs(config: Config, shapes: Mapping[str, Shape]) -> DiskNeeds:
    settings = config.run
    has_optimizer = not settings.no_save_optim and settings.train_iters > 0
    checkpoint, export = float(_RUN_CONFIG_BYTES + in_flight_bytes(config)), 0.0
    for name, role in config.trained_roles.items():
        shape, size = shapes[name], value_bytes(role)
        tables = 1 if shape.tied or ROLES[name].head == "value" else 2
        weights = count_weights(shape, range(shape.layers), tables).total
        description = _MODEL_CONFIG_BYTES + _TOKEN_BYTES * shape.vocabulary
        copies, size_saved = (3, FP32) if has_optimizer else (1, size)  # the master, and Adam's two moments
        saved, blocks = weights, _block_count(shape)
        if role.has_adapters:
            saved = count_adapters(shape, role.lora, range(shape.layers)).total
            blocks = len(adapter_shapes(shape, role.lora.lora_target_modules, 1))
        checkpoint += copies * (saved * size_saved + blocks * _BLOCK_BYTES) + description
        export += (weights * size + description + sent_adapter_bytes(shape, role)) * (name == "actor")
    saves, kept = _most_saves(config), settings.keep_checkpoints + _evaluates(config)  # and the best
    return DiskNeeds(checkpoint, export, min(kept, saves), min(kept + 1, saves))


def in_flight_bytes(config: Config) -> int:
    """In each checkpoint, if every response that is not yet trained is as long as it may be."""
    if not (config.on_policy and config.rl.max_staleness):
        return 0
    responses = config.most_groups_in_flight * config.rl.n_samples_per_prompt
    return responses * min(config.max_response_tokens, config.max_sample_tokens) * _SAMPLED_BYTES


def disk_warnings(config: Config, shapes: Mapping[str, Shape], folder: Path, saved: float) -> list[str]:
    """`saved` is what the run's checkpoints take already."""
    needs, free = disk_needs(config, shapes), shutil.disk_usage(folder).free
    if max(needs.peak - saved, needs.checkpoint) <= free:
        return []
    when = "Not even the next checkpoint fits" if needs.checkpoint > free else "The checkpoints may not fit"
    return [
        f"Warning: {when} on the disk of {folder}, which has {gib(free)} free. The run needs {needs}. Free "
        "some space, or in megatron_training set save to another disk, lower keep_checkpoints or set "
        "no_save_optim."
    ]


def _block_count(shape: Shape) -> int:
    """Near enough, for one rank."""
    mlps = shape.dense_layers + (shape.layers - shape.dense_layers) * shape.experts
    return 3 + shape.layers * (5 + shape.saved_blocks) + 3 * mlps


def _evaluates(config: Config) -> bool:
    """Before the last iteration, so that the best checkpoint can be an early one."""
    settings = config.run
    return settings.eval_iters != 0 and 0 < settings.eval_interval < settings.train_iters


def _most_saves(config: Config) -> int:
    """Of a run that is never stopped."""
    settings = config.run
    before_last = max(settings.train_iters - 1, 0)
    if settings.save_interval_minutes or settings.exit_duration_in_mins:
        return before_last + 1
    intervals = (settings.save_interval, settings.eval_interval * _evaluates(config))
    return min(sum(before_last // interval for interval in intervals if interval), before_last) + 1
