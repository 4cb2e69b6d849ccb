"""Episodes' scores as metrics, and what to say of those that failed."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from mindspeed_rl_port.agents.episode import Episode
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import Note, RunError

MOST_CAUSES_SHOWN = 3


def by_verifier(episodes: Iterable[Episode]) -> dict[tuple[str, str | None], list[float]]:
    """A verifier's scores under (name, None), and other numbers under (name, key). NaN where it failed."""
    found: dict[tuple[str, str | None], list[float]] = defaultdict(list)
    failures: Counter[str] = Counter()
    for episode in episodes:
        for name, outcome in episode.outcomes.items():
            failures[name] += bool(outcome.cause)
            if outcome.score is not None:
                found[name, None].append(outcome.score)
            for key, value in outcome.extras.items():
                if isinstance(value, float) and math.isfinite(value):
                    found[name, key].append(value)
    for (name, extra), values in found.items():
        values += [] if extra is None else [math.nan] * failures[name]
    return found


def means(named_values: Iterable[tuple[str, float]]) -> dict[str, float]:
    """By name, over the values that are not NaN."""
    lists = defaultdict(list)
    for name, value in named_values:
        if math.isfinite(value):
            lists[name].append(value)
    return {name: fmean(values) for name, values in lists.items()}


def has_rewards(episodes: Iterable[Episode], config: Config) -> bool:
    return config.needs_rewards or config.has_scorer or any(episode.is_rewarded for episode in episodes)


def agent_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    counts = [episode.chat_log.counts for episode in episodes if episode.chat_log]
    if not counts:
        return {}
    calls, errors = (fmean(each[name] for each in counts) for name in ("tool_calls", "tool_errors"))
    return {
        **spread("turns", [len(episode.turns) for episode in episodes]),
        **spread("tool_call_num", [each["tool_rounds"] for each in counts]),  # MindSpeed-RL's name
        "tool_calls/mean": calls,
        "tool_errors/mean": errors,
        "tool_errors/ratio": errors / calls if calls else 0.0,
    }


def spread(name: str, values: ArrayLike) -> dict[str, float]:
    array = np.asarray(values, np.float64)
    return {f"{name}/{kind}": float(getattr(array, kind)()) for kind in ("mean", "max", "min")}


def failure_fields(episode: Episode) -> dict[str, str | None]:
    """For the logs. They leave out the file's folder, which may have come from a secret variable."""
    return {"cause": episode.cause, "place": os.path.basename(episode.prompt.place)}


def report_failures(episodes: Sequence[Episode], what: str, consequence: str, note: Note) -> None:
    """The commonest causes, each with a row. It is an error if no episode has a reward."""
    failed = [episode for episode in episodes if episode.cause]
    places = {episode.cause: episode.prompt.place for episode in reversed(failed)}
    causes = [
        f"\n  {count} x {cause}. The first is of {places[cause]}"
        for cause, count in Counter(episode.cause for episode in failed).most_common(MOST_CAUSES_SHOWN)
    ]
    if all(math.isnan(episode.reward) for episode in episodes):
        raise RunError(f"All {len(episodes)} {what} failed to be graded:{''.join(causes)}")
    if failed:
        note(f"{len(failed)} of {len(episodes)} {what} {consequence}:{''.join(causes)}")
