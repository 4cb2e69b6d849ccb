"""Two GRPO updates and a rollout, under a layout and in plain transformers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch

from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.config.schema.config import SMALLEST_DEFAULT_BUDGET, Config
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.engine.role import Role, start_roles
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import adapter_shapes
from mindspeed_rl_port.models.architecture import read_architecture
from mindspeed_rl_port.packing.routes import ROUTES
from mindspeed_rl_port.packing.sample import Floats, Sample
from mindspeed_rl_port.rollout.handle import Rollout, complete
from mindspeed_rl_port.rollout.turns import Request
from mindspeed_rl_port.verify import errors
from mindspeed_rl_port.verify.errors import Check, norm, summary, token_check, token_errors
from mindspeed_rl_port.verify.forced_routes import with_random_routes
from mindspeed_rl_port.verify.plain_adapters import random_adapters
from mindspeed_rl_port.verify.probe import ProbeWorker
from mindspeed_rl_port.verify.reference import Reference
from mindspeed_rl_port.weights.source import WeightSource

NEW_TOKENS = 6
_WORST_TOKEN = "log-probs, worst token"
# Every term of the loss is on.
_LOSS = RLConfig(init_kl_coef=0.1, entropy_coeff=0.05)
# Clipping bites, and Adam's update is close to linear in the gradient, so it cannot hide a wrong scale.
_OPTIMIZER = {"lr": 1.0, "adam_eps": 1.0, "clip_grad": 0.1, "weight_decay": 0.001}


def ragged_batch(groups: Sequence[tuple[int, Sequence[int]]], vocab_size: int, seed: int = 0) -> list[Sample]:
    """Random tokens for (prompt length, response lengths) groups."""
    generator = np.random.default_rng(seed)
    prompts = [generator.integers(0, vocab_size, length) for length, _ in groups]
    return [
        Sample(group, prompts[group], generator.integers(0, vocab_size, length))
        for group, (_, lengths) in enumerate(groups)
        for length in lengths
    ]


def compare(
    config: Config,
    source: WeightSource,
    samples: Sequence[Sample],
    cluster: Cluster,
    worker: type[ProbeWorker] = ProbeWorker,
    updates: int = 2,
) -> list[Check]:
    """The second update is the first that overlaps its communication with compute."""
    config = _for_comparison(config, samples)
    if config.on_policy and config.rl.routing_replay:
        samples = with_random_routes(samples, shape_of(source.config.to_dict()))
    elif config.actor.bf16:
        source = _with_every_expert(source)
    if config.actor.has_adapters and not source.adapter:
        lora = config.actor.lora
        shapes = adapter_shapes(shape_of(source.config.to_dict()), lora.lora_target_modules, lora.lora_r)
        source = replace(source, adapter=partial(random_adapters, shapes, lora))
    temperature = config.generate.sampling_config.temperature if config.on_policy else 1.0
    actor = start_roles(config, {"actor": source}, cluster, worker)["actor"]
    reference = Reference(source, config.actor, temperature)
    checks = [
        replace(check, name=f"update {number}: {check.name}")
        for number in range(1, updates + 1)
        for check in _update(actor, reference, samples, number)
    ]
    if config.on_policy:
        # The sampler's few tokens would give an unsteady yardstick of their own.
        earlier = [check.yardstick for check in checks if check.name.endswith(_WORST_TOKEN)]
        checks.append(_rollout(actor, reference, samples, max(earlier, default=0.0)))
    return checks


def compare_teacher(
    config: Config,
    source: WeightSource,
    samples: Sequence[Sample],
    cluster: Cluster,
    worker: type[ProbeWorker],
) -> list[Check]:
    """It only ever gives log-probs."""
    settings = config.roles["teacher"]
    source = _with_every_expert(source) if settings.bf16 else source
    teacher = start_roles(_for_comparison(config, samples), {"teacher": source}, cluster, worker)["teacher"]
    reference = Reference(source, settings, config.generate.sampling_config.temperature)
    ours, plain = teacher.infer(samples), reference.log_probs(samples)
    rounding = token_errors(reference.log_probs(samples, bf16=True) if settings.bf16 else plain, plain)
    checks = _log_prob_checks(ours, plain, rounding, settings.bf16)
    return [replace(check, name=f"teacher: {check.name}") for check in checks]


def _log_prob_checks(
    ours: Sequence[Floats], plain: Sequence[Floats], rounding: Floats, bf16: bool
) -> Iterator[Check]:
    if bf16:
        yield Check("log-probs, mean", token_errors(ours, plain).mean(), rounding.mean())
    yield token_check(_WORST_TOKEN if bf16 else "log-probs", ours, plain, rounding.max())


def _with_every_expert(source: WeightSource) -> WeightSource:
    """Rounding flips near-tied routes, other ones on each side, and one flip outweighs all other errors."""
    fields = source.config.to_dict()
    if not (shape := shape_of(fields)).experts:
        return source
    fields |= {"num_experts_per_tok": shape.experts, "topk_group": fields.get("n_group")}
    return replace(source, config=read_architecture(fields, source.location))


def _for_comparison(config: Config, samples: Sequence[Sample]) -> Config:
    """Dropout and the balance loss depend on the layout by their nature, so they are off."""
    actor = config.actor.with_keys(**_OPTIMIZER, hidden_dropout=0.0, moe_aux_loss_coeff=0.0)
    dtype = "bfloat16" if actor.bf16 else "float32"
    sampling = {"max_tokens": NEW_TOKENS, "stop": (), "stop_token_ids": ()}  # a tiny model has no tokenizer
    generate = {"sampling_config": sampling, "dtype": dtype, "max_model_len": None}
    # The default budget follows max_tokens, which is about to change.
    default = max(config.max_sample_tokens * config.sequences_per_row, SMALLEST_DEFAULT_BUDGET)
    rl = {"max_packing_token_size": config.rl.max_packing_token_size or default}
    config = config.with_roles(actor=actor).replace(generate=generate, rl=rl)
    return _with_room_for_episodes(config, samples)


def _with_room_for_episodes(config: Config, samples: Sequence[Sample]) -> Config:
    """A budget that was chosen for single turns may be too small for an episode and its branches."""
    episodes = [sample.branch_lengths for sample in samples if sample.scored is not None]
    padded = 0 if config.rl.use_remove_padding else max(max(sample.branch_lengths) for sample in samples)
    largest = max((sum(max(length, padded) for length in lengths) for lengths in episodes), default=0)
    keys = map(config.budget_key, ("update", "actor_forward", "teacher_forward"))
    needed = largest * config.sequences_per_row
    return config.replace(rl={key: max(getattr(config.rl, key), needed) for key in keys})


def _update(actor: Role, reference: Reference, samples: Sequence[Sample], seed: int) -> Iterator[Check]:
    bf16, ours, plain = actor.settings.bf16, actor.infer(samples), reference.log_probs(samples)
    rounded = reference.log_probs(samples, bf16=True) if bf16 else plain
    rounding = token_errors(rounded, plain)
    yield from _log_prob_checks(ours, plain, rounding, bf16)

    # In bf16 each side's ratios start from its own log-probs, as in training. From another's, rounding
    # would push single tokens over the clip range's ends, and chance would decide the comparison.
    batch = partial(_with_random_targets, samples, seed=seed)
    grpo = partial(policy_loss, rl=_LOSS, kl_coef=_LOSS.init_kl_coef)
    loss = actor.backward(batch(ours if bf16 else plain), grpo)["actor/loss"]
    plain_loss, yardsticks = _plain_backward(reference, batch(plain), batch(rounded) if bf16 else None)
    # One number's own rounding error can be near zero by luck, so the loss and the norm borrow a yardstick.
    yield Check("loss", abs(loss - plain_loss) / max(abs(plain_loss), 1.0), rounding.mean())
    gradients = reference.gradients()
    whole = errors.whole_error(yardsticks, gradients)
    usual = median(yardsticks.values())  # a tensor can be lucky too
    for copy, choose in (("first", min), ("last", max)):
        found = errors.gradient_errors(actor.group.call_all("gradients", "actor", choose)[0], gradients)
        name = f"gradients, {copy} replica"
        yield summary([Check(name, found[key], max(yardsticks[key], usual), key) for key in found])
        if bf16:
            yield Check(f"whole gradient, {copy} replica", errors.whole_error(found, gradients), whole)
    yield from _step(actor, reference, whole)


def _plain_backward(
    reference: Reference, samples: Sequence[Sample], in_bf16: Sequence[Sample] | None
) -> tuple[float, dict[str, float]]:
    """Leaves the fp32 gradients in the reference. Returns their loss, and each bf16 gradient's error."""
    if in_bf16 is None:
        return reference.backward(samples, _LOSS), dict.fromkeys(reference.gradients(), 0.0)
    reference.backward(in_bf16, _LOSS, bf16=True)
    rounded = reference.gradients()
    loss = reference.backward(samples, _LOSS)
    return loss, errors.gradient_errors(rounded, reference.gradients())


def _step(actor: Role, reference: Reference, yardstick: float) -> Iterator[Check]:
    before = {name: tensor.clone() for name, tensor in reference.weights().items()}
    ours, plain = actor.step(actor.settings.optimizer.lr)["actor/grad_norm"], reference.step()
    yield Check("gradient norm", abs(ours - plain) / plain, yardstick)
    arrays = actor.group.call_all("weights", "actor")[0]
    after = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if not actor.settings.bf16:  # bf16 weights round most of one step away
        plain_after = reference.weights()
        # The second term allows for the rounding of the weights themselves.
        scales = {name: norm(plain_after[name] - before[name]) + 2e-3 * norm(before[name]) for name in after}
        found = {name: norm(after[name] - plain_after[name]) / (scales[name] or 1.0) for name in after}
        yield summary([Check("weight change", error, where=name) for name, error in found.items()])
    reference.load(after)


def _with_random_targets(samples: Sequence[Sample], log_probs: Sequence[Floats], seed: int) -> list[Sample]:
    """Ratios fall on both sides of the clip range, and far from its ends, where the gradient jumps."""
    generator = np.random.default_rng(seed)
    targeted = [
        sample.with_targets(
            advantage=generator.normal(),
            old_log_prob=log_prob + generator.choice([-0.7, 0.0, 0.0, 0.7], len(log_prob)),
            ref_log_prob=log_prob + generator.uniform(-0.5, 0.5, len(log_prob)),
            sampler_log_prob=log_prob,
        )
        for sample, log_prob in zip(samples, log_probs, strict=True)
    ]
    return weighted(targeted, token_level=True)


def _rollout(actor: Role, reference: Reference, samples: Sequence[Sample], least_yardstick: float) -> Check:
    """One prompt for each rank's sampler at least. Under replay, transformers follows its routes."""
    rollout = Rollout(actor.group, stop_ids=[])
    rollout.load(actor.weights(), version=actor.steps)
    prompts = list({sample.group: sample.prompt for sample in samples}.values())
    prompts = [prompts[i % len(prompts)] for i in range(max(actor.group.size, len(prompts)))]
    request = partial(Request, with_routes=ROUTES in samples[0].inputs)
    turns = complete(rollout, [request(prompt, seed) for seed, prompt in enumerate(prompts)])
    drawn = [
        Sample(0, t.context, t.ids, inputs={ROUTES: t.routes.whole()} if t.routes else {}) for t in turns
    ]
    plain = reference.log_probs(drawn)
    rounded = reference.log_probs(drawn, bf16=True) if actor.settings.bf16 else plain
    yardstick = max(least_yardstick, token_errors(rounded, plain).max())
    return token_check("sampler after the weight sync", [turn.log_probs for turn in turns], plain, yardstick)
