"""Held-out evaluation of the policy's own answers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mindspeed_rl_port.agents.episodes import Episode, Rollouts
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.loops.metrics import Metrics
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.timer import PhaseTimer

SHOWN = 6
# Training's keys start with its iteration, from 1. One key for every evaluation keeps noise out of the curve.
_SEED_KEY = (0,)


class Evaluation:
    def __init__(self, run: Run, rollouts: Rollouts, prompts: Sequence[Prompt]) -> None:
        self._run, self._rollouts, self._prompts = run, rollouts, prompts
        self.shown: dict[str, Any] = {}  # the first and the latest evaluation, as JSON

    def __call__(self, iteration: int) -> Metrics:
        rl = self._run.config.rl
        untimed = PhaseTimer()  # all of it counts as timing/eval
        answers = [
            group[0] for group in self._rollouts.collect(self._prompts, 1, _SEED_KEY, untimed, greedy=True)
        ]
        metrics = {"eval/score": float(np.nanmean([answer.reward for answer in answers]))}
        if (k := rl.eval_samples) > 1:
            groups = self._rollouts.collect(self._prompts, k, _SEED_KEY, untimed)
            metrics[f"eval/avg@{k}"] = float(
                np.nanmean([[episode.reward for episode in group] for group in groups])
            )
            if rl.rule_reward:
                solved = [any(e.scores[rl.verifier_function[0]] >= 1 for e in group) for group in groups]
                metrics[f"eval/pass@{k}"] = float(np.mean(solved))
        self._show(iteration, answers[:SHOWN], metrics["eval/score"])
        return metrics

    def _show(self, iteration: int, answers: list[Episode], score: float) -> None:
        rows = [(self._question(answer), *_verdict(answer)) for answer in answers]
        self.shown = {**self.shown, "after" if iteration else "before": {"score": score, "rows": rows}}
        if iteration == 0:
            self._run.display.answers("Held-out answers before training", rows)
        elif iteration == self._run.config.run.train_iters:
            _compare(self._run.display, self.shown)

    def _question(self, episode: Episode) -> str:
        return " ".join(
            str(self._run.tokenizer.decode(episode.prompt.ids.tolist(), skip_special_tokens=True)).split()
        )


def show_again(display: Display, shown: Mapping[str, Any] | None) -> None:
    """What a finished run achieved."""
    if shown and shown.keys() == {"before", "after"}:
        _compare(display, shown)
        display.note(
            f"Held-out score: {shown['before']['score']:.3f} before, {shown['after']['score']:.3f} after."
        )


def _compare(display: Display, shown: Mapping[str, Any]) -> None:
    pairs = zip(shown.get("before", {}).get("rows", ()), shown["after"]["rows"], strict=False)
    display.before_after([(*old, *new[1:]) for old, new in pairs if old[0] == new[0]])


def _verdict(episode: Episode) -> tuple[str, float | None]:
    return episode.text, None if math.isnan(episode.reward) else episode.reward
