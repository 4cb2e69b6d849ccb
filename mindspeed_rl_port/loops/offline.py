"""The offline loop: SFT and DPO."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import torch

from mindspeed_rl_port.algorithms.losses import dpo_loss, sft_loss
from mindspeed_rl_port.algorithms.schedule import learning_rate
from mindspeed_rl_port.algorithms.tokens import Loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.data.examples import Demonstration, Pair
from mindspeed_rl_port.engine.engine import as_tokens
from mindspeed_rl_port.engine.role import Role, with_outputs
from mindspeed_rl_port.packing.sample import Floats, Sample
from mindspeed_rl_port.run.job import Job
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.tracking.metrics import Metrics


def train(run: Run) -> None:
    config, actor, objective = run.config, run.roles["actor"], Objective(run.job, run.roles)

    for iteration in run.iterations(lambda _: objective.evaluate()):
        samples = objective.samples(run.next_examples())  # for DPO, with the reference's log-probs
        lr = learning_rate(config.actor.optimizer, iteration - 1, config.run.train_iters)
        with run.job.phase("update"):
            metrics = actor.update(samples, objective.loss, lr)
        run.record(iteration, metrics)


class Objective:
    """SFT's or DPO's loss, and the samples that it takes."""

    def __init__(self, job: Job, roles: Mapping[str, Role]) -> None:
        self._job, self._roles = job, roles
        self.loss: Loss = sft_loss
        if job.config.algorithm == "dpo":
            run, beta = job.config.run, job.config.rl.beta
            self.loss = partial(
                dpo_loss, kind=run.dpo_loss_type, beta=beta, label_smoothing=run.dpo_label_smoothing
            )

    def samples(self, examples: Sequence[Demonstration | Pair]) -> list[Sample]:
        samples = []
        for group, example in enumerate(examples):
            if isinstance(example, Pair):
                samples.append(Sample(group, example.prompt, example.chosen))
                samples.append(Sample(group, example.prompt, example.rejected))
            else:
                samples.append(Sample(group, example.prompt, example.response, example.scored))
        if self._job.config.algorithm == "dpo":
            with self._job.phase(ROLES["ref"].phase):
                samples = with_outputs(samples, "ref_log_prob", self._roles["ref"])
        return self._weighted(samples)

    def evaluate(self) -> Metrics:
        scored = list(zip(self._held_out, self._roles["actor"].infer(self._held_out), strict=True))
        sources = [example.source for example in self._job.examples.valid]
        metrics = self._figures(scored, "")
        for source in dict.fromkeys(sources) if len(set(sources)) > 1 else ():
            own = [(sample, output) for sample, output in scored if sources[sample.group] == source]
            metrics |= self._figures(own, f"/{source}")
        return metrics

    def _figures(self, scored: Sequence[tuple[Sample, Floats]], suffix: str) -> Metrics:
        samples, outputs = zip(*scored, strict=True)
        log_probs = torch.from_numpy(np.concatenate(outputs))
        terms = self.loss(as_tokens(self._weighted(samples), log_probs, torch.zeros_like(log_probs)))
        names = {"loss": "eval/loss", "rewards/accuracies": "eval/accuracy"}
        return {name + suffix: float(terms[term]) for term, name in names.items() if term in terms}

    def _weighted(self, samples: Sequence[Sample]) -> list[Sample]:
        if self._job.config.algorithm == "sft":
            return weighted(samples, self._job.config.rl.token_level_loss)
        return [sample.with_targets(weight=2 / len(samples)) for sample in samples]  # two to a pair

    @cached_property
    def _held_out(self) -> list[Sample]:
        return self.samples(self._job.examples.valid)  # once, since the reference never changes
