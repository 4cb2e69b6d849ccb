"""The actor and any teacher against plain transformers: which model, which text, and in which precisions."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mindspeed_rl_port.cluster.launch import Cluster, ForkedCluster
from mindspeed_rl_port.cluster.ray_session import cluster_accelerators
from mindspeed_rl_port.config.mindspeed.model_blocks import hf_config_from_block
from mindspeed_rl_port.config.pipeline import layers_per_chunk
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES, SHARED, RoleConfig
from mindspeed_rl_port.devices.memory import host_bytes
from mindspeed_rl_port.devices.select import choose_device
from mindspeed_rl_port.errors import Note, UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.models.architecture import layer_number, read_architecture, tensor_shapes
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.run.setup import check_teacher, load_tokenizer
from mindspeed_rl_port.verify.batches import passages_batch, random_batch, rows_batch
from mindspeed_rl_port.verify.compare import compare, compare_teacher
from mindspeed_rl_port.verify.errors import FP32_TOLERANCE, Check
from mindspeed_rl_port.verify.probe import ProbeWorker
from mindspeed_rl_port.verify.reference import computes_in_fp64
from mindspeed_rl_port.verify.shrink import save_random_model, tiny_architecture, with_few_ranks, with_layers
from mindspeed_rl_port.weights.locations import NotAtHandError, pin_model
from mindspeed_rl_port.weights.opening import describe, open_source
from mindspeed_rl_port.weights.source import WeightSource

# Bytes of host memory per parameter: the reference with Adam and two copies to compare, and one CPU rank.
REFERENCE_BYTES, CPU_RANK_BYTES = 32, 24
FP64_BYTES = 16  # more, for a reference that computes in fp64: its copy of a weight, and the gradient of that
SHORT_WINDOW = 5
_NO_WEIGHTS = "No weights are at hand. {} Add --tiny to check the layout on a small random model."


def compare_layout(
    config: Config, tiny: bool, note: Note, worker: type[ProbeWorker] = ProbeWorker
) -> Iterator[tuple[bool, list[Check]]]:
    """Whether it ran in bf16, and the checks, for each precision in turn."""
    quiet_libraries()
    # vLLM's kernels take neither a tiny model nor fp32. In a run, rollout/logprob_error watches it.
    config = config.replace(generate={"backend": "builtin"})
    architectures = {}
    for name in filter(config.roles.get, ("actor", "teacher")):
        role, architectures[name] = _architecture(name, config.roles[name], tiny, note)
        config = config.with_roles(**{name: role})
    validate(config, architectures, require_inputs=False)
    for name, fields in architectures.items():
        yield from _compare_role(name, config, fields, tiny, note, worker)


def _compare_role(
    name: str, config: Config, fields: dict[str, Any], tiny: bool, note: Note, worker: type[ProbeWorker]
) -> Iterator[tuple[bool, list[Check]]]:
    with tempfile.TemporaryDirectory(prefix="msrl-verify-") as folder:
        if tiny:
            device = "cpu" if config.run.device == "cpu" else choose_device("auto", cluster_accelerators)
            role, source = _tiny_model(name, config, fields, Path(folder))
        else:
            device = choose_device(config.run.device, cluster_accelerators)
            role, source = _real_model(name, config, fields, device)
        layout, kind = role.layout, "model" if name == "actor" else name
        shape = shape_of(source.config.to_dict())
        precision = "fp64" if computes_in_fp64(source) else "fp32"
        note(
            f"Comparing {'a tiny' if tiny else 'the'} {source.config.model_type} {kind} "
            f"({source.config.num_hidden_layers} of {fields['num_hidden_layers']} layers) "
            f"on {layout.num_ranks} {device} rank(s) with transformers in {precision}: "
            f"DP {layout.data_parallel_size}, TP {layout.tensor_model_parallel_size}, "
            f"PP {layout.pipeline_model_parallel_size}, CP {layout.context_parallel_size}, "
            f"EP {layout.expert_model_parallel_size}."
        )
        if (shape.window or 0) > SHORT_WINDOW:
            note(f"Its window is cut from {shape.window} to {SHORT_WINDOW} for random tokens, which are few.")
        if role.has_adapters:
            note(f"With LoRA, the gradients are those of {'its' if source.adapter else 'random'} adapters.")
        # fp32 is the sharp test of the layout, so it runs even for a bf16 config.
        for bf16 in (False, True) if role.bf16 else (False,):
            trial = config.with_roles(**{name: role.with_keys(bf16=bf16)})
            if bf16 and not tiny:
                samples, text = _real_text(trial, shape, note)
            else:
                samples, text = random_batch(trial, shape), "random tokens"
            model = source if bf16 and not tiny else _with_short_window(source)
            with ForkedCluster() if device == "cpu" else Cluster(device, in_process=False) as cluster:
                checks = (compare if name == "actor" else compare_teacher)(
                    trial, model, samples, cluster, worker
                )
            if bf16:
                experts = ", with every expert chosen" * hasattr(source.config, "num_experts_per_tok")
                weights = "random" if tiny else "the real"
                note(f"\nbf16: on {weights} weights and {text}{experts}.")
                note(
                    "The yardstick is the error of transformers in bf16. "
                    f"Both are measured from its {precision}."
                )
            else:
                note(f"\nfp32: tolerance {FP32_TOLERANCE:g}")
            yield bf16, checks


def _with_short_window(source: WeightSource) -> WeightSource:
    fields = source.config.to_dict()
    if (shape_of(fields).window or 0) <= SHORT_WINDOW:
        return source
    return replace(
        source, config=read_architecture(fields | {"sliding_window": SHORT_WINDOW}, source.location)
    )


def _architecture(name: str, role: RoleConfig, tiny: bool, note: Note) -> tuple[RoleConfig, dict[str, Any]]:
    """The role with its hub model pinned to one commit, and the model's config.json."""
    try:
        if not role.load:
            section = SHARED if name == "actor" else ROLES[name].section
            raise NotAtHandError(f"The config names no model in {section}.load.")
        keys = ["load", "tokenizer_name_or_path"] if role.tokenizer_name_or_path == role.load else ["load"]
        role = role.with_keys(**dict.fromkeys(keys, pin_model(role.load, note)))
        return role, describe(name, role)[0]
    except NotAtHandError as error:
        if not tiny:
            raise UserError(_NO_WEIGHTS.format(error)) from error
        if fields := hf_config_from_block(role):
            return role, fields
        raise UserError(f"{error} --tiny needs the model's config.json or a `model` block.") from error


def _tiny_model(
    name: str, config: Config, fields: dict[str, Any], folder: Path
) -> tuple[RoleConfig, WeightSource]:
    role = with_few_ranks(config.roles[name])
    chunks = len(layers_per_chunk(role, fields["num_hidden_layers"]))
    fields, role = with_layers(tiny_architecture(fields, role), role, max(chunks, 2))
    save_random_model(fields, folder)
    role = role.with_keys(load=str(folder))
    return role, open_source(name, role, fields, config.run)


def _real_model(
    name: str, config: Config, fields: dict[str, Any], device: str
) -> tuple[RoleConfig, WeightSource]:
    """With as many layers as fit in two thirds of this machine's memory."""
    role = config.roles[name]
    try:
        source = open_source(name, role, fields, config.run)
    except NotAtHandError as error:
        raise UserError(_NO_WEIGHTS.format(error)) from error
    if source.drawn:
        raise UserError(_NO_WEIGHTS.format(f"{role.load} holds a tokenizer only."))
    if name == "teacher":
        check_teacher(config, source, load_tokenizer(config).get_vocab())
    memory = host_bytes() * 2 // 3
    forms = shape_of(source.config.to_dict()).forms
    reference = REFERENCE_BYTES + FP64_BYTES * any(kind == "delta" for kind, _ in forms)
    room = memory // (reference + (CPU_RANK_BYTES * role.layout.num_ranks if device == "cpu" else 0))
    per_layer = np.zeros(source.config.num_hidden_layers)
    for tensor, shape in source.shapes.items():
        per_layer[max(layer_number(tensor), 0)] += math.prod(shape)
    layers = int((per_layer.cumsum() <= room).sum())
    needed = 1 + max(map(forms.index, forms))  # so that a layer of every form is checked
    if layers < needed:
        raise UserError(
            f"The check needs the first {needed} layer(s) of {role.load}, and only {layers} fit in this "
            "machine's memory beside the reference. Add --tiny."
        )
    fields, role = with_layers(fields, role, layers)
    smaller = read_architecture(fields, role.load)
    return role, replace(source, config=smaller, shapes=tensor_shapes(smaller, value_head=False))


def _real_text(config: Config, shape: Shape, note: Note) -> tuple[list[Sample], str]:
    """The most fitting samples that are at hand, and their name. A layout can be checked before its data."""
    batches, vocab_size = {"the built-in passages": passages_batch}, shape.vocabulary
    if paths := config.data.train_paths:
        batches = {f"the first rows of {', '.join(paths)}": rows_batch, **batches}
    for name, batch in batches.items():
        try:
            samples = batch(config, load_tokenizer(config))
            if max(max(sample.prompt.max(), sample.response.max()) for sample in samples) >= vocab_size:
                raise UserError(f"The tokenizer gives ids beyond the model's {vocab_size} embeddings.")
            return samples, name
        except UserError as error:
            note(f"\nNote: bf16 cannot be checked on {name}. {error}")
    return random_batch(config, shape), "random tokens"
