"""Held-out evaluation of the policy's own answers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, compress, filterfalse
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspeed_rl_port.agents.collector import Collector
from mindspeed_rl_port.agents.episode import Episode, Group
from mindspeed_rl_port.agents.episodes import Episodes
from mindspeed_rl_port.agents.scores import (
    agent_metrics,
    by_verifier,
    failure_fields,
    has_rewards,
    means,
    report_failures,
)
from mindspeed_rl_port.data.examples import Tokenizer
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.loops.teacher import held_out_kl
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.storage.run_folder import RunFolder
from mindspeed_rl_port.tracking.display import Cell, Display
from mindspeed_rl_port.tracking.metrics import Metrics

SHOWN = 6
_HEADLINES = {"score": "score", "reverse_kl": "reverse KL"}  # of eval/*, with their words


def evaluate_policy(
    collector: Collector, teacher: Role | None, folder: RunFolder, iteration: int
) -> tuple[Metrics, list[Episode]]:
    """With the greedy answers. All evaluations have iteration 0's seeds, to keep noise out of the curve."""
    job, k = collector.job, collector.job.config.rl.eval_samples
    prompts = job.examples.valid
    answers = [answer for (answer,) in collector.collect(prompts, 1, greedy=True)]
    groups = collector.collect(prompts, k) if k > 1 or teacher else []
    folder.log_samples("eval", iteration, _log_rows(answers, groups))
    report_failures([*answers, *chain(*groups)], "held-out answers", "failed to be graded", job.note)

    summarise: Callable[..., Metrics] = partial(_summary, [prompt.source for prompt in prompts])
    rewards = _counting_failures([episode.reward for episode in chain(answers, *groups)])
    is_scored = has_rewards(chain(answers, *groups), job.config)
    metrics = summarise("eval/score", rewards[: len(answers)]) if is_scored else {}
    metrics["eval/failed"] = sum(bool(answer.cause) for answer in answers)
    for (name, key), values in by_verifier(answers).items():
        suffix = "" if key is None else f"/{key}"
        metrics[f"eval/verifier/{name}{suffix}"] = float(_counting_failures(values).mean())
    if of_agent := agent_metrics(answers):
        metrics |= {f"eval/{name}": of_agent[f"{name}/mean"] for name in ("turns", "tool_calls")}
    if k > 1 and is_scored:
        metrics |= summarise(f"eval/avg@{k}", rewards[len(answers) :].reshape(-1, k).mean(axis=1))
        if job.grader or any(answer.outcomes for answer in answers):
            metrics |= summarise(f"eval/pass@{k}", [any(map(_passes, group)) for group in groups])
    if teacher and any(episode.turns for episode in chain(*groups)):
        collector.rollout.make_way()
        metrics |= held_out_kl(teacher, groups)
    return metrics, answers


def _counting_failures(scores: Sequence[float]) -> NDArray[np.float64]:
    """A failed one counts as 0, or as the lowest score if that is lower. Left out, it would flatter."""
    return np.nan_to_num(scores, nan=min([0.0, *filterfalse(math.isnan, scores)]))


def _passes(episode: Episode) -> bool:
    """By the first verifier that applies."""
    scores = (outcome.score for outcome in episode.outcomes.values() if outcome.score is not None)
    return not episode.cause and next(scores, 0) >= 1


def _summary(sources: Sequence[str], name: str, by_prompt: Sequence[float]) -> Metrics:
    """The standard error is over prompts, since the answers to one prompt are not independent."""
    values = list(map(float, by_prompt))
    metrics = {name: fmean(values)}
    if len(values) > 1:
        metrics[f"{name}_stderr"] = stdev(values) / math.sqrt(len(values))
    if len(set(sources)) > 1:
        metrics |= means(zip((f"{name}/{source}" for source in sources), values, strict=True))
    return metrics


def _log_rows(answers: Sequence[Episode], groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for is_greedy, episodes in ((True, answers), (False, chain(*groups))):
        for episode in episodes:
            yield episode.as_row() | failure_fields(episode) | {"greedy": is_greedy}


def evaluate_and_show(run: Run, episodes: Episodes, iteration: int) -> Metrics:
    """The first evaluation shows a few answers, and the last shows them beside its own."""
    job, shown = run.job, run.state.evaluation
    with episodes.set_aside() as collector:
        metrics, answers = evaluate_policy(collector, run.roles.get("teacher"), run.folder, iteration)
    rows = [shown_row(answer, job.tokenizer) for answer in answers[:SHOWN]]
    figures = {name: metrics[f"eval/{name}"] for name in _HEADLINES if f"eval/{name}" in metrics}
    shown["after" if iteration else "before"] = figures | {"rows": rows}
    if iteration == 0:
        headers = "Prompt", "Response", "Reward"
        _table(job.display, "Held-out answers before training", headers, rows, "score" in figures)
    elif iteration == run.config.run.train_iters:
        _compare(job.display, shown)
    return metrics


def shown_row(episode: Episode, tokenizer: Tokenizer) -> tuple[str, str, float | None]:
    """An agent's has its calls, as in `tide(port='Hull') -> At noon.`, and not its long system message."""
    exchanges = episode.chat_log.exchanges if episode.chat_log else ()
    opening = exchanges[0].messages if exchanges else ()  # an environment may have added to the row's
    asked = [message.get("content") for message in opening if message.get("role") == "user"]
    ids = episode.prompt.ids.tolist()
    question = str(asked[-1] if asked else tokenizer.decode(ids, skip_special_tokens=True))
    steps = []
    for exchange in exchanges[:-1]:
        for call in exchange.answer.get("tool_calls", ()):
            arguments = (f"{name}={value!r}" for name, value in call["function"]["arguments"].items())
            steps.append(f"{call['function']['name']}({', '.join(arguments)})")
    reward = None if math.isnan(episode.reward) else episode.reward
    return " ".join(question.split()), " -> ".join([*steps, episode.reply]), reward


def show_again(display: Display, shown: Mapping[str, Any] | None) -> None:
    """What a finished run achieved."""
    if shown and shown.keys() == {"before", "after"}:
        _compare(display, shown)
        before, after = shown["before"], shown["after"]
        for name, words in _HEADLINES.items():
            if name in before and name in after:
                display.note(f"Held-out {words}: {before[name]:.3f} before, {after[name]:.3f} after.")


def _compare(display: Display, shown: Mapping[str, Any]) -> None:
    pairs = zip(shown.get("before", {}).get("rows", ()), shown["after"]["rows"], strict=False)
    rows = [(*old, *new[1:]) for old, new in pairs if old[0] == new[0]]
    is_scored = any("score" in evaluation for evaluation in shown.values())
    headers = "Prompt", "Before", "Reward", "After", "Reward"
    _table(display, "Before and after training", headers, rows, is_scored)


def _table(
    display: Display, title: str, headers: Sequence[str], rows: Sequence[Sequence[Cell]], is_scored: bool
) -> None:
    """Distillation alone has no reward to show."""
    kept = [is_scored or header != "Reward" for header in headers]
    display.table(title, list(compress(headers, kept)), [list(compress(row, kept)) for row in rows])
