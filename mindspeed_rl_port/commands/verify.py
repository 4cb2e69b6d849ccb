"""`msrl verify`: the actor's layout against plain transformers."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from mindspeed_rl_port.cluster.discover import cluster_accelerators
from mindspeed_rl_port.cluster.launch import Cluster, ForkedCluster
from mindspeed_rl_port.commands.quiet import quiet_libraries
from mindspeed_rl_port.config.architecture import hf_config_from_block
from mindspeed_rl_port.config.pipeline import layers_per_chunk
from mindspeed_rl_port.config.rules import validate
from mindspeed_rl_port.config.schema import Config, RoleConfig
from mindspeed_rl_port.devices.memory import host_bytes
from mindspeed_rl_port.devices.select import choose_device
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.models.architecture import layer_number, read_architecture, tensor_shapes
from mindspeed_rl_port.models.families import FAMILIES
from mindspeed_rl_port.models.source import NotAtHandError, Source, describe, open_source
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.verify.compare import Check, compare, ragged_batch
from mindspeed_rl_port.verify.probe import ProbeWorker
from mindspeed_rl_port.verify.shrink import (
    save_random_model,
    tiny_architecture,
    with_few_ranks,
    with_layers,
)

LONGEST_SAMPLE = 48
# Bytes of host memory per parameter: the reference with Adam and two copies to compare, and one CPU rank.
REFERENCE_BYTES, CPU_RANK_BYTES = 32, 24


def run(config: Config, tiny: bool, worker: type[ProbeWorker] = ProbeWorker) -> int:
    quiet_libraries()
    # vLLM's kernels take neither a tiny model nor fp32. In a run, rollout/logprob_error watches it.
    config = config.model_copy(update={"generate": config.generate.model_copy(update={"backend": "builtin"})})
    fields = _architecture(config.actor, tiny)
    validate(config, {"actor": fields}, require_inputs=False)
    with tempfile.TemporaryDirectory(prefix="msrl-verify-") as folder:
        if tiny:
            device = "cpu" if config.actor.device == "cpu" else choose_device("auto", cluster_accelerators)
            role, source = _tiny_model(config.actor, fields, Path(folder))
        else:
            device = choose_device(config.actor.device, cluster_accelerators)
            role, source = _real_model(config.actor, fields, device)
        print(
            f"Comparing {'a tiny' if tiny else 'the'} {source.config.model_type} model "
            f"({source.config.num_hidden_layers} of {fields['num_hidden_layers']} layers) "
            f"on {role.num_ranks} {device} rank(s) with transformers in fp32: DP {role.data_parallel_size}, "
            f"TP {role.tensor_model_parallel_size}, PP {role.pipeline_model_parallel_size}, "
            f"CP {role.context_parallel_size}, EP {role.expert_model_parallel_size}.",
            flush=True,
        )
        samples = _batch(config, role, source.config.vocab_size)
        passed = True
        # fp32 is the sharp test of the layout, so it runs even for a bf16 config.
        for bf16 in (False, True)[: 1 + role.bf16]:
            trial = config.model_copy(update={"actor": role.model_copy(update={"bf16": bf16})})
            with ForkedCluster() if device == "cpu" else Cluster(device, in_process=False) as cluster:
                model = _for_bf16(source, tiny) if bf16 else source
                checks = compare(trial, model, samples, cluster, worker)
            passed &= _report("bf16" if bf16 else "fp32", checks, drawn=bool(model.drawn))
    return 0 if passed else 1


def _architecture(role: RoleConfig, tiny: bool) -> dict[str, Any]:
    try:
        if not role.load:
            raise NotAtHandError("The config names no model in megatron_training.load.")
        return describe("actor", role)[0]
    except NotAtHandError as error:
        if not tiny:
            raise _no_weights(error) from error
        if fields := hf_config_from_block(role):
            return fields
        raise UserError(f"{error} --tiny needs the model's config.json or a `model` block.") from error


def _no_weights(cause: object) -> UserError:
    return UserError(
        f"No weights are at hand. {cause} Add --tiny to check the layout on a small random model."
    )


def _tiny_model(role: RoleConfig, fields: dict[str, Any], folder: Path) -> tuple[RoleConfig, Source]:
    role = with_few_ranks(role)
    chunks = len(layers_per_chunk(role, fields["num_hidden_layers"]))
    fields, role = with_layers(tiny_architecture(fields, role), role, max(chunks, 2))
    save_random_model(fields, folder)
    role = role.model_copy(update={"load": str(folder)})
    return role, open_source("actor", role, fields)


def _real_model(role: RoleConfig, fields: dict[str, Any], device: str) -> tuple[RoleConfig, Source]:
    """With as many layers as fit in two thirds of this machine's memory."""
    try:
        source = open_source("actor", role, fields)
    except NotAtHandError as error:
        raise _no_weights(error) from error
    if source.drawn:
        raise _no_weights(f"{role.load} holds a tokenizer only.")
    memory = host_bytes() * 2 // 3
    room = memory // (REFERENCE_BYTES + (CPU_RANK_BYTES * role.num_ranks if device == "cpu" else 0))
    per_layer = np.zeros(source.config.num_hidden_layers)
    for name, shape in source.shapes.items():
        per_layer[max(layer_number(name), 0)] += math.prod(shape)
    layers = int((per_layer.cumsum() <= room).sum())
    has_experts = FAMILIES[source.config.model_type].has_experts
    needed = 1 + next((i for i in range(len(per_layer)) if has_experts(source.config, i)), 0)
    if layers < needed:
        raise UserError(
            f"The check needs the first {needed} layer(s) of {role.load}, and only {layers} fit in this "
            "machine's memory beside the reference. Add --tiny."
        )
    fields, role = with_layers(fields, role, layers)
    config = read_architecture(fields, role.load)
    return role, replace(source, config=config, shapes=tensor_shapes(config, value_head=False))


def _for_bf16(source: Source, tiny: bool) -> Source:
    """The model with nothing that would magnify rounding until it passed for a fault.

    Rounding flips near-tied routing choices, so every expert is chosen. And it moves some of a trained
    model's gradients by a third or more, in transformers too, so the weights are drawn afresh.
    """
    fields = source.config.to_dict()
    if "num_experts_per_tok" in fields:
        fields |= {
            "num_experts_per_tok": source.config.num_local_experts,
            "topk_group": fields.get("n_group"),
        }
    drawn = {} if tiny else dict.fromkeys(source.shapes, 0.5 / math.sqrt(source.config.hidden_size))
    return replace(source, config=read_architecture(fields, source.location), drawn=drawn)


def _batch(config: Config, role: RoleConfig, vocab_size: int) -> list[Sample]:
    """Uneven groups, among them the shortest possible prompt and response."""
    generator = np.random.default_rng(role.seed)
    half = max(min(config.max_sample_tokens, LONGEST_SAMPLE) // 2, 1)
    groups = [(1, [1, half])]
    for _ in range(2 * role.data_parallel_size + 1):
        responses = 2 if config.algorithm == "dpo" else generator.integers(1, 5)
        prompt, *lengths = generator.integers(1, half + 1, 1 + responses).tolist()
        groups.append((prompt, lengths))
    return ragged_batch(groups, vocab_size, role.seed)


def _report(dtype: str, checks: Sequence[Check], drawn: bool) -> bool:
    table = Table("Check", "Error", "Result", "Where", box=box.SIMPLE_HEAD, pad_edge=False)
    for check in checks:
        table.add_row(check.name, f"{check.error:.1e}", "ok" if check.passed else "DIFFERS", check.where)
    print(f"\n{dtype}: tolerance {checks[0].tolerance:g}{', on random weights' * drawn}")
    Console(markup=False, highlight=False, width=120).print(table)
    failed = [check for check in checks if not check.passed]
    if not failed:
        print(f"{dtype}: this layout matches transformers.", flush=True)
        return True
    print(f"{dtype}: MISMATCH, first in {failed[0].name}.")
    if parameter := next(
        (c.where for c in failed if "gradients" in c.name or "weight change" in c.name), None
    ):
        print(f"The first parameter that differs is {parameter}.", flush=True)
    return False
