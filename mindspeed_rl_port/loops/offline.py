"""The offline loop: SFT and DPO."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from mindspeed_rl_port.algorithms.losses import dpo_loss, sft_loss
from mindspeed_rl_port.algorithms.schedule import learning_rate
from mindspeed_rl_port.algorithms.tokens import Loss
from mindspeed_rl_port.data.examples import Demonstration, Pair
from mindspeed_rl_port.data.load import Splits
from mindspeed_rl_port.data.order import batch_indices
from mindspeed_rl_port.engine.engine import as_tokens
from mindspeed_rl_port.engine.role import weighted, with_outputs
from mindspeed_rl_port.loops.metrics import Metrics
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.run.run import Run


class OfflineTrainer:
    def __init__(self, run: Run, examples: Splits[Demonstration] | Splits[Pair]) -> None:
        self.run, self.examples = run, examples
        self.actor, settings = run.roles["actor"], run.config.run
        self.loss: Loss = sft_loss
        if run.config.algorithm == "dpo":
            self.loss = partial(
                dpo_loss,
                kind=settings.dpo_loss_type,
                beta=run.config.rl.beta,
                label_smoothing=settings.dpo_label_smoothing,
            )
        self._held_out: list[Sample] = []
        self._position = 0  # rows taken so far

    def fit(self) -> None:
        self.run.loop(self, self.evaluate if self.examples.valid else None)

    def state(self) -> dict[str, Any]:
        return {"position": self._position}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._position = state["position"]

    def iterate(self, iteration: int) -> Metrics:
        settings, train = self.run.config.run, self.examples.train
        size = settings.global_batch_size
        rows = batch_indices(
            len(train), self._position, size, settings.seed, not self.run.config.data.no_shuffle
        )
        self._position += size
        samples = self._samples([train[row] for row in rows])
        with self.run.timer("update"):
            return self.actor.update(
                samples,
                self.loss,
                learning_rate(self.actor.settings.optimizer, iteration - 1, settings.train_iters),
            )

    def evaluate(self, iteration: int) -> Metrics:
        self._held_out = self._held_out or self._samples(self.examples.valid)  # the reference never changes
        log_probs = torch.from_numpy(np.concatenate(self.actor.infer(self._held_out)))
        terms = self.loss(as_tokens(self._held_out, log_probs, torch.zeros_like(log_probs)))
        names = {"loss": "eval/loss", "rewards/accuracies": "eval/accuracy"}
        return {name: float(terms[term]) for term, name in names.items() if term in terms}

    def _samples(self, examples: Sequence[Demonstration | Pair]) -> list[Sample]:
        samples = []
        for group, example in enumerate(examples):
            if isinstance(example, Pair):
                samples += [
                    Sample(group, example.prompt, response) for response in (example.chosen, example.rejected)
                ]
            else:
                samples.append(Sample(group, example.prompt, example.response, example.scored))
        if self.run.config.algorithm == "sft":
            return weighted(samples, self.run.config.rl.token_level_loss)
        with self.run.timer("reference_model"):
            samples = with_outputs(samples, "ref_log_prob", self.run.roles["ref"])
        return [sample.with_targets(weight=1 / len(examples)) for sample in samples]
