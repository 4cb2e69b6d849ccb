"""The on-policy loop: GRPO, DAPO, PPO and their variants."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch

from mindspeed_rl_port.agents.batches import Batches
from mindspeed_rl_port.agents.episodes import Episode, Rollouts
from mindspeed_rl_port.algorithms.advantages import Array, gae, group_advantages, whiten
from mindspeed_rl_port.algorithms.kl import kl_estimate, next_kl_coef
from mindspeed_rl_port.algorithms.losses import policy_loss, value_loss
from mindspeed_rl_port.algorithms.schedule import learning_rate
from mindspeed_rl_port.algorithms.tokens import Loss
from mindspeed_rl_port.config.schema.rl import POLICY_LOSSES
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.data.load import Splits
from mindspeed_rl_port.engine.role import Role, weighted, with_outputs
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.loops.evaluation import Evaluation
from mindspeed_rl_port.loops.metrics import Metrics, batch_metrics, over_steps, rollout_rows, spread
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rewards.grader import Grader
from mindspeed_rl_port.run.run import Run

MOST_LOGPROB_GAP = 1.0  # nats a token, which no rounding explains


class OnPolicyTrainer:
    def __init__(self, run: Run, prompts: Splits[Prompt], grader: Grader | None) -> None:
        self.run, self.rl = run, run.config.rl
        self.actor, self.ref, self.critic = run.roles["actor"], run.roles.get("ref"), run.roles.get("critic")
        rollouts = Rollouts(run, grader)
        self.batches = Batches(run, rollouts, prompts.train)
        self.evaluation = Evaluation(run, rollouts, prompts.valid) if prompts.valid else None
        self.kl_coef = self.rl.init_kl_coef

    def fit(self) -> None:
        self.actor.group.call_all("sync_sampler")
        self.run.loop(self, self.evaluation)

    def state(self) -> dict[str, Any]:
        return {
            "position": self.batches.position,
            "empty_in_a_row": self.batches.empty_in_a_row,
            "init_kl_coef": self.rl.init_kl_coef,
            "kl_coef": self.kl_coef,
            "evaluation": self.evaluation and self.evaluation.shown,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.batches.position, self.batches.empty_in_a_row = state["position"], state.get("empty_in_a_row", 0)
        if self.rl.kl_ctrl_type == "adaptive" and state.get("init_kl_coef") == self.rl.init_kl_coef:
            self.kl_coef = state["kl_coef"]
        if self.evaluation and state.get("evaluation"):
            self.evaluation.shown = state["evaluation"]

    def iterate(self, iteration: int) -> Metrics:
        rl, timer = self.rl, self.run.timer
        groups, metrics = self.batches.next(iteration)
        if not groups:
            return metrics
        episodes = list(chain.from_iterable(groups))
        samples = [episode.sample for episode in episodes]
        schedule = list(self._mini_batches(samples, iteration))

        if self.ref and rl.use_kl_in_reward:
            with timer("old_log_p"):
                samples = with_outputs(samples, "old_log_prob", self.actor)
        if self.ref:
            with timer("reference_model"):
                samples = with_outputs(samples, "ref_log_prob", self.ref)
        if self.critic:
            with timer("critic_model"):
                samples = with_outputs(samples, "old_value", self.critic)
        with timer("adv"):
            samples = self._with_advantages(samples, self._token_rewards(samples, episodes, metrics), metrics)

        if self.critic:
            with timer("update_critic"):
                loss = partial(value_loss, clip_range=rl.cliprange_value)
                metrics |= self._update(self.critic, loss, samples, schedule, iteration)
        if not self.critic or iteration > rl.critic_warmup:
            kl_coef = 0.0 if rl.use_kl_in_reward else self.kl_coef
            skipped = self._without_gradient(samples, schedule, kl_coef)
            # With a single step, the update's own forward pass is the old policy's.
            if len(schedule) > 1 and "old_log_prob" not in samples[0].targets:
                with timer("old_log_p"):
                    samples = with_outputs(samples, "old_log_prob", self.actor, skipped)
            with timer("update"):
                loss = partial(policy_loss, rl=rl, kl_coef=kl_coef)
                metrics |= self._update(self.actor, loss, samples, schedule, iteration, skipped)
            metrics["train/skipped_samples"] = len(skipped)
            with timer("resharding_to_infer"):
                self.actor.group.call_all("sync_sampler")
        if "actor/kl_loss" in metrics:
            metrics["actor/kl_coef"] = self.kl_coef
            if math.isfinite(metrics["actor/kl_loss"]):
                self.kl_coef = next_kl_coef(self.kl_coef, metrics["actor/kl_loss"], len(samples), rl)

        first_epoch = chain.from_iterable(schedule[: len(schedule) // rl.epochs])
        self.run.folder.log_rollouts(
            iteration, rollout_rows([episodes[i] for i in first_epoch], rl.log_rollouts)
        )
        return metrics | batch_metrics(episodes, self.run.config.algorithm)

    def _mini_batches(self, samples: Sequence[Sample], iteration: int) -> Iterator[list[int]]:
        """The indices of each optimizer step's samples. A mini-batch is a number of whole groups."""
        groups = [list(indices) for _, indices in groupby(range(len(samples)), lambda i: samples[i].group)]
        generator = np.random.default_rng([self.run.config.run.seed, iteration])
        for _ in range(self.rl.epochs):
            if self.rl.shuffle_mini_batch:
                groups = [groups[number] for number in generator.permutation(len(groups))]
            for start in range(0, len(groups), self.rl.mini_batch_size):
                yield list(chain.from_iterable(groups[start : start + self.rl.mini_batch_size]))

    def _token_rewards(
        self, samples: Sequence[Sample], episodes: Sequence[Episode], metrics: Metrics
    ) -> list[Array]:
        """The reward on each response's last token, less the KL penalty on every token if that goes here."""
        rewards = [np.append(np.zeros(len(e.sample.response) - 1), e.reward) for e in episodes]
        if not (self.ref and self.rl.use_kl_in_reward):
            return rewards
        pairs = (
            [torch.tensor(s.targets[name]) for name in ("old_log_prob", "ref_log_prob")] for s in samples
        )
        penalties = [kl_estimate(old, ref, self.rl.kl_penalty).double().numpy() for old, ref in pairs]
        metrics["actor/kl_loss"] = float(np.concatenate(penalties).mean())
        return [reward - self.kl_coef * penalty for reward, penalty in zip(rewards, penalties, strict=True)]

    def _with_advantages(
        self, samples: Sequence[Sample], rewards: Sequence[Array], metrics: Metrics
    ) -> list[Sample]:
        if not self.critic:
            by_group = groupby(zip(samples, rewards, strict=True), lambda pair: pair[0].group)
            totals = (np.array([reward.sum() for _, reward in group]) for _, group in by_group)
            per_sample = np.concatenate([group_advantages(group, self.rl.adv_estimator) for group in totals])
            return [
                s.with_targets(advantage=advantage) for s, advantage in zip(samples, per_sample, strict=True)
            ]
        values = [sample.targets["old_value"].astype(np.float64) for sample in samples]
        raw = gae(rewards, values, self.rl.gamma, self.rl.lam)
        returns, advantages = [a + v for a, v in zip(raw, values, strict=True)], whiten(raw)
        for name, arrays in {"values": values, "returns": returns, "advantages": advantages}.items():
            metrics |= spread(f"critic/{name}", np.concatenate(arrays))
        return [
            s.with_targets(advantage=a, returns=g)
            for s, a, g in zip(samples, advantages, returns, strict=True)
        ]

    def _without_gradient(
        self, samples: Sequence[Sample], schedule: Sequence[list[int]], kl_coef: float
    ) -> set[int]:
        """The samples with no advantage, if the loss is a multiple of it. They need no pass."""
        other_terms = kl_coef or self.rl.entropy_coeff or self.actor.settings.moe_aux_loss_coeff
        if other_terms or self.rl.policy_loss not in POLICY_LOSSES:
            return set()
        idle = {index for index, sample in enumerate(samples) if not sample.targets["advantage"].any()}
        for indices in schedule:
            if idle.issuperset(indices):  # one group still runs, for the metrics and the sampler's check
                idle -= {index for index in indices if samples[index].group == samples[indices[0]].group}
        return idle

    def _update(
        self,
        role: Role,
        loss: Loss,
        samples: Sequence[Sample],
        schedule: Sequence[list[int]],
        iteration: int,
        skipped: Container[int] = (),
    ) -> Metrics:
        fixed_length = (
            self.run.config.generate.sampling_config.max_tokens
            if self.rl.adv_estimator == "dr_grpo"
            else None
        )
        steps = []
        for step, indices in enumerate(schedule):
            mini_batch = [samples[index] for index in indices]
            left_out = {place for place, index in enumerate(indices) if index in skipped}
            terms = role.backward(
                weighted(mini_batch, self.rl.token_level_loss, fixed_length, left_out), loss
            )
            self._check_sampler(terms.get("rollout/logprob_gap", 0.0))
            lr = learning_rate(
                role.settings.optimizer, iteration - 1 + step / len(schedule), self.run.config.run.train_iters
            )
            steps.append(terms | role.step(lr))
        return over_steps(steps, role.name)

    def _check_sampler(self, gap: float) -> None:
        if gap > MOST_LOGPROB_GAP:
            dropout = "Set hidden_dropout=0. " if self.actor.settings.hidden_dropout else ""
            raise RunError(
                f"The sampler ({self.run.config.generate.backend}) and the trainer are not running the same "
                f"model: their log-probs differ by {gap:.3g} a token on average, and at most "
                f"{MOST_LOGPROB_GAP:g} is accepted. That update was not taken. {dropout}Run `msrl verify`. "
                "If it passes, the rollout engine has wrong weights or kernels: try another build of it, "
                "or another generate_config.backend."
            )
