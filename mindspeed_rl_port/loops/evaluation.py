"""Held-out evaluation of the policy's own answers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from mindspeed_rl_port.agents.collector import Collector
from mindspeed_rl_port.agents.episode import Episode
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.metrics import Metrics

SHOWN = 6


def evaluate_policy(collector: Collector, prompts: Sequence[Prompt]) -> tuple[Metrics, list[Episode]]:
    """With the greedy answers. All evaluations have iteration 0's seeds, to keep noise out of the curve."""
    rl = collector.job.config.rl
    answers = [answer for (answer,) in collector.collect(prompts, 1, iteration=0, greedy=True)]
    failed = sum(math.isnan(answer.reward) for answer in answers)
    metrics = {"eval/score": _mean_reward(answers), "eval/failed": failed}
    if (k := rl.eval_samples) > 1:
        groups = collector.collect(prompts, k, iteration=0)
        metrics[f"eval/avg@{k}"] = _mean_reward(chain(*groups))
        if rl.rule_reward:
            solved = [any(e.scores[rl.verifier_function[0]] >= 1 for e in group) for group in groups]
            metrics[f"eval/pass@{k}"] = float(np.mean(solved))
    return metrics, answers


def _mean_reward(episodes: Iterable[Episode]) -> float:
    """A failed one counts as 0, or as the lowest reward if that is lower. Left out, it would flatter."""
    rewards = np.array([episode.reward for episode in episodes])
    return float(np.nan_to_num(rewards, nan=np.nanmin(rewards, initial=0)).mean())


def evaluate_and_show(run: Run, collector: Collector, iteration: int) -> Metrics:
    """The first evaluation shows a few answers, and the last shows them beside its own."""
    job, shown = run.job, run.state.evaluation
    metrics, answers = evaluate_policy(collector, job.examples.valid)
    rows = []
    for answer in answers[:SHOWN]:
        question = str(job.tokenizer.decode(answer.prompt.ids.tolist(), skip_special_tokens=True))
        reward = None if math.isnan(answer.reward) else answer.reward
        rows.append((" ".join(question.split()), answer.reply, reward))
    shown["after" if iteration else "before"] = {"score": metrics["eval/score"], "rows": rows}
    if iteration == 0:
        job.display.table("Held-out answers before training", ("Prompt", "Response", "Reward"), rows)
    elif iteration == run.config.run.train_iters:
        _compare(job.display, shown)
    return metrics


def show_again(display: Display, shown: Mapping[str, Any] | None) -> None:
    """What a finished run achieved."""
    if shown and shown.keys() == {"before", "after"}:
        _compare(display, shown)
        before, after = shown["before"]["score"], shown["after"]["score"]
        display.note(f"Held-out score: {before:.3f} before, {after:.3f} after.")


def _compare(display: Display, shown: Mapping[str, Any]) -> None:
    pairs = zip(shown.get("before", {}).get("rows", ()), shown["after"]["rows"], strict=False)
    rows = [(*old, *new[1:]) for old, new in pairs if old[0] == new[0]]
    display.table("Before and after training", ("Prompt", "Before", "Reward", "After", "Reward"), rows)
