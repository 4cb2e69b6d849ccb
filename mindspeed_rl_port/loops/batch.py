"""An iteration's episodes as the engine's samples, and the targets that they gain ahead of the update."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal, Self

import numpy as np
import torch

from mindspeed_rl_port.agents.episode import Episode, Group, as_samples
from mindspeed_rl_port.agents.scores import has_rewards, spread
from mindspeed_rl_port.algorithms.advantages import Array, gae, group_advantages, whiten
from mindspeed_rl_port.algorithms.kl import kl_estimate
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.engine.role import with_outputs
from mindspeed_rl_port.loops.teacher import reverse_kl, teacher_log_probs
from mindspeed_rl_port.packing.sample import Ints, Sample
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.tracking.metrics import Metrics

Indices = list[int]  # into a batch's episodes and samples


@dataclass(frozen=True)
class Batch:
    episodes: list[Episode]
    samples: list[Sample]  # one for each episode
    groups: list[Indices]
    steps: list[Indices]  # the mini-batch of each optimizer step, which is a number of whole groups
    metrics: Metrics
    kl: float | None = None  # from the reference, where the rewards pay for it

    @classmethod
    def of(cls, groups: Sequence[Group], config: Config, iteration: int) -> Self:
        episodes = list(chain.from_iterable(groups))
        samples = as_samples(episodes)
        numbers = iter(range(len(episodes)))
        indices = [list(islice(numbers, len(group))) for group in groups]
        scorer = "critic" if config.algorithm == "ppo" else config.algorithm
        scores = spread(f"{scorer}/score", [episode.reward for episode in episodes])
        metrics = {
            **(scores if has_rewards(episodes, config) else {}),
            **spread("response_length", [episode.num_sampled for episode in episodes]),
            **spread("prompt_length", [len(episode.turns[0].context) for episode in episodes]),
            "train/samples": len(episodes),
        }
        lags = [iteration - 1 - np.concatenate([turn.versions for turn in e.turns]) for e in episodes]
        if any(lag.any() for lag in lags):
            samples = [s.with_targets(is_stale=lag > 0) for s, lag in zip(samples, lags, strict=True)]
        if config.rl.max_staleness:
            metrics |= _staleness(np.concatenate(lags))
        return cls(episodes, samples, indices, list(_mini_batches(indices, config, iteration)), metrics)

    def log_rows(self, limit: int | Literal["all"]) -> Iterator[dict[str, Any]]:
        """In the order of the first epoch."""
        order = list(dict.fromkeys(chain.from_iterable(self.steps)))
        for index in order if limit == "all" else order[:limit]:
            episode, sample = self.episodes[index], self.samples[index]
            means = {"advantage": np.mean(sample.targets["advantage"], dtype=np.float64)}
            if "teacher_log_prob" in sample.targets:
                means["reverse_kl"] = reverse_kl(sample).mean()
            yield episode.as_row() | episode.sampling() | means


def with_log_probs(run: Run, batch: Batch) -> Batch:
    """Each role's output for each token. The actor's waits for its update, unless an advantage needs it."""
    samples = batch.samples
    for name, role in run.roles.items():
        spec = ROLES[name]
        if spec.target and (name != "actor" or _rewards_pay_for_kl(run) or "teacher" in run.roles):
            with run.job.phase(spec.phase):
                samples = with_outputs(samples, spec.target, role)
    if teacher := run.roles.get("teacher"):
        with run.job.phase(ROLES["teacher"].phase):
            taught = zip(samples, teacher_log_probs(teacher, samples), strict=True)
        samples = [sample.with_targets(teacher_log_prob=log_probs) for sample, log_probs in taught]
    return replace(batch, samples=samples)


def with_advantages(run: Run, batch: Batch) -> Batch:
    with run.job.phase("adv"):
        rewards = [np.append(np.zeros(e.num_sampled - 1), e.reward) for e in batch.episodes]
        if _rewards_pay_for_kl(run):
            penalties = [_kl_penalty(sample, run.config) for sample in batch.samples]
            rewards = [r - run.state.kl_coef * kl for r, kl in zip(rewards, penalties, strict=True)]
            batch = replace(batch, kl=float(np.concatenate(penalties).mean()))
        estimate = _against_values if "critic" in run.roles else _against_group
        batch = estimate(batch, rewards, run.config)
        return _with_teaching(batch, run.config.rl.distill_coef) if "teacher" in run.roles else batch


def _with_teaching(batch: Batch, coef: float) -> Batch:
    """This comes last, so that no baseline, whitening or critic changes the teacher's term."""
    kls = [reverse_kl(sample) for sample in batch.samples]
    pairs = zip(batch.samples, kls, strict=True)
    samples = [s.with_targets(advantage=s.targets["advantage"] - coef * kl) for s, kl in pairs]
    metrics = {"distill/reverse_kl": float(np.concatenate(kls).mean()), "distill/coef": coef}
    return replace(batch, samples=samples, metrics=batch.metrics | metrics)


def _against_group(batch: Batch, rewards: Sequence[Array], config: Config) -> Batch:
    totals = (np.array([rewards[index].sum() for index in group]) for group in batch.groups)
    advantages = np.concatenate([group_advantages(group, config.rl.adv_estimator) for group in totals])
    samples = [s.with_targets(advantage=a) for s, a in zip(batch.samples, advantages, strict=True)]
    return replace(batch, samples=samples)


def _against_values(batch: Batch, rewards: Sequence[Array], config: Config) -> Batch:
    values = [sample.targets["old_value"].astype(np.float64) for sample in batch.samples]
    raw = gae(rewards, values, config.rl.gamma, config.rl.lam)
    returns, advantages = [a + v for a, v in zip(raw, values, strict=True)], whiten(raw)
    metrics = dict(batch.metrics)
    for name, arrays in {"values": values, "returns": returns, "advantages": advantages}.items():
        metrics |= spread(f"critic/{name}", np.concatenate(arrays))
    targets = zip(batch.samples, advantages, returns, strict=True)
    samples = [sample.with_targets(advantage=a, returns=g) for sample, a, g in targets]
    return replace(batch, samples=samples, metrics=metrics)


def _staleness(lags: Ints) -> Metrics:
    figures = {"mean": lags.mean(), "max": lags.max(), "ratio": (lags > 0).mean()}
    return {f"staleness/{name}": float(value) for name, value in figures.items()}


def _rewards_pay_for_kl(run: Run) -> bool:
    return "ref" in run.roles and run.config.rl.use_kl_in_reward


def _kl_penalty(sample: Sample, config: Config) -> Array:
    old, ref = (torch.tensor(sample.targets[name]) for name in ("old_log_prob", "ref_log_prob"))
    return kl_estimate(old, ref, config.rl.kl_penalty).double().numpy()


def _mini_batches(groups: list[Indices], config: Config, iteration: int) -> Iterator[Indices]:
    rl, generator = config.rl, np.random.default_rng([config.run.seed, iteration])
    for _ in range(rl.epochs):
        if rl.shuffle_mini_batch:
            groups = [groups[number] for number in generator.permutation(len(groups))]
        for start in range(0, len(groups), rl.mini_batch_size):
            yield list(chain.from_iterable(groups[start : start + rl.mini_batch_size]))
