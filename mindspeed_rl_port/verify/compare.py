"""Two GRPO updates and a rollout, under a layout and in plain transformers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.config.schema import SMALLEST_DEFAULT_BUDGET, Config, RLConfig
from mindspeed_rl_port.models.source import Source
from mindspeed_rl_port.packing.sample import Floats, Ints, Sample
from mindspeed_rl_port.rollout.requests import Request
from mindspeed_rl_port.trainers.roles import Role, start_roles, weighted
from mindspeed_rl_port.trainers.rollouts import generate
from mindspeed_rl_port.verify.probe import ProbeWorker
from mindspeed_rl_port.verify.reference import Reference

FP32_TOLERANCE = 1e-4
BF16_TOLERANCE = 0.15
NEW_TOKENS = 6
# Every term of the loss is on.
_LOSS = RLConfig(init_kl_coef=0.1, entropy_coeff=0.05)
# Clipping bites, and Adam's update is close to linear in the gradient, so it cannot hide a wrong scale.
_OPTIMIZER = {"lr": 1.0, "adam_eps": 1.0, "clip_grad": 0.1, "weight_decay": 0.001}


@dataclass(frozen=True)
class Check:
    name: str
    error: float  # the worst
    tolerance: float
    where: str = ""  # the first item above the tolerance, or else the worst

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def ragged_batch(groups: Sequence[tuple[int, Sequence[int]]], vocab_size: int, seed: int = 0) -> list[Sample]:
    """Random tokens for (prompt length, response lengths) groups."""
    generator = np.random.default_rng(seed)

    def draw(length: int) -> Ints:
        return generator.integers(0, vocab_size, length)

    prompts = [draw(length) for length, _ in groups]
    return [
        Sample(group, prompts[group], draw(length))
        for group, (_, lengths) in enumerate(groups)
        for length in lengths
    ]


def compare(
    config: Config,
    source: Source,
    samples: Sequence[Sample],
    cluster: Cluster,
    worker: type[ProbeWorker] = ProbeWorker,
    updates: int = 2,
) -> list[Check]:
    """The second update is the first that overlaps its communication with compute."""
    config = _for_comparison(config)
    temperature = config.generate.sampling_config.temperature if config.on_policy else 1.0
    actor = start_roles(config, {"actor": source}, cluster, worker)["actor"]
    reference = Reference(source, config.actor, temperature)
    tolerance = BF16_TOLERANCE if config.actor.bf16 else FP32_TOLERANCE
    checks = []
    for number in range(1, updates + 1):
        for name, errors in _update(actor, reference, samples, number):
            checks.append(_check(f"update {number}: {name}", errors, tolerance))
    if config.on_policy:
        checks.append(
            _check("sampler after the weight sync", _rollout(actor, reference, samples, config), tolerance)
        )
    return checks


def _for_comparison(config: Config) -> Config:
    """Dropout and the balance loss depend on the layout by their nature, so they are off."""
    actor = config.actor.model_copy(update={**_OPTIMIZER, "hidden_dropout": 0.0, "moe_aux_loss_coeff": 0.0})
    sampling = config.generate.sampling_config.model_copy(update={"max_tokens": NEW_TOKENS})
    dtype = "bfloat16" if actor.bf16 else "float32"
    generate = config.generate.model_copy(
        update={"sampling_config": sampling, "dtype": dtype, "max_model_len": None}
    )
    # The default budget follows max_tokens, which is about to change.
    budget = config.rl.max_packing_token_size or max(
        config.max_sample_tokens * config.sequences_per_row, SMALLEST_DEFAULT_BUDGET
    )
    rl = config.rl.model_copy(update={"max_packing_token_size": budget})
    return config.model_copy(update={"actor": actor, "generate": generate, "rl": rl})


def _update(
    actor: Role, reference: Reference, samples: Sequence[Sample], seed: int
) -> Iterator[tuple[str, dict[str, float]]]:
    plain = [reference.log_probs(sample).numpy() for sample in samples]
    yield "log-probs", _log_prob_errors(actor.infer(samples), plain, actor.settings.bf16)

    samples = weighted(_with_random_targets(samples, plain, seed), token_level=True)
    loss = actor.backward(samples, partial(policy_loss, rl=_LOSS, kl_coef=_LOSS.init_kl_coef))["actor/loss"]
    plain_loss = reference.backward(samples, _LOSS)
    yield "loss", {"": abs(loss - plain_loss) / max(abs(plain_loss), 1.0)}
    for copy, choose in (("first", min), ("last", max)):
        ours = actor.group.call_all("gradients", "actor", choose)[0]
        yield f"gradients, {copy} replica", gradient_errors(ours, reference.gradients())

    before = {name: tensor.clone() for name, tensor in reference.weights().items()}
    norm, plain_norm = actor.step(actor.settings.lr)["actor/grad_norm"], reference.step()
    yield "gradient norm", {"": abs(norm - plain_norm) / plain_norm}
    after = {
        name: torch.from_numpy(array) for name, array in actor.group.call_all("weights", "actor")[0].items()
    }
    if not actor.settings.bf16:  # bf16 weights round most of one step away
        plain_after = reference.weights()
        # The second term allows for the rounding of the weights themselves.
        scales = {
            name: _norm(plain_after[name] - before[name]) + 2e-3 * _norm(before[name]) for name in after
        }
        yield (
            "weight change",
            {name: _norm(after[name] - plain_after[name]) / (scales[name] or 1.0) for name in after},
        )
    reference.load(after)


def _with_random_targets(samples: Sequence[Sample], log_probs: Sequence[Floats], seed: int) -> list[Sample]:
    """Ratios fall on both sides of the clip range, and far from its ends, where the gradient jumps."""
    generator = np.random.default_rng(seed)
    return [
        sample.with_targets(
            advantage=generator.normal(),
            old_log_prob=log_prob + generator.choice([-0.7, 0.0, 0.0, 0.7], len(log_prob)),
            ref_log_prob=log_prob + generator.uniform(-0.5, 0.5, len(log_prob)),
            sampler_log_prob=log_prob,
        )
        for sample, log_prob in zip(samples, log_probs, strict=True)
    ]


def _rollout(
    actor: Role, reference: Reference, samples: Sequence[Sample], config: Config
) -> dict[str, float]:
    """One prompt for each rank's sampler at least."""
    actor.group.call_all("sync_sampler")
    prompts = list({sample.group: sample.prompt for sample in samples}.values())
    prompts = [prompts[i % len(prompts)] for i in range(max(actor.group.size, len(prompts)))]
    completions = generate(actor.group, [Request(prompt, (i,)) for i, prompt in enumerate(prompts)], [])
    plain = [
        reference.log_probs(Sample(0, p, c.ids)).numpy() for p, c in zip(prompts, completions, strict=True)
    ]
    return _log_prob_errors([completion.log_probs for completion in completions], plain, config.actor.bf16)


def _log_prob_errors(ours: Sequence[Floats], plain: Sequence[Floats], bf16: bool) -> dict[str, float]:
    """Absolute in fp32. In bf16 a logit has three digits, so the error is relative above 1."""
    errors = (
        np.abs(a - b) / (np.maximum(np.abs(b), 1) if bf16 else 1) for a, b in zip(ours, plain, strict=True)
    )
    return {
        f"sample {index}": float(error.mean() if bf16 else error.max()) for index, error in enumerate(errors)
    }


def gradient_errors(ours: Mapping[str, Floats], plain: Mapping[str, Tensor]) -> dict[str, float]:
    """Relative L2 errors. A gradient below a millionth of the whole is rounding, so that is the floor."""
    floor = 1e-6 * math.hypot(*map(_norm, plain.values()))
    return {
        name: _norm(torch.from_numpy(ours[name]) - grad) / max(_norm(grad), floor)
        if name in ours
        else math.inf
        for name, grad in plain.items()
        if grad.numel()
    }


def _norm(values: Tensor | ArrayLike) -> float:
    return float(torch.linalg.vector_norm(torch.as_tensor(values), dtype=torch.float64))


def _check(name: str, errors: Mapping[str, float], tolerance: float) -> Check:
    errors = {item: math.inf if math.isnan(error) else error for item, error in errors.items()}
    worst = max(errors, key=errors.__getitem__)
    return Check(
        name, errors[worst], tolerance, next((item for item in errors if errors[item] > tolerance), worst)
    )
