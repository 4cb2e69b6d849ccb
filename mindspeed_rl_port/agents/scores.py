"""Episodes' scores as metrics, and what to say of those that failed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from mindspeed_rl_port.agents.episode import Episode
from mindspeed_rl_port.errors import Note, RunError

MOST_CAUSES_SHOWN = 3


def by_verifier(episodes: Iterable[Episode]) -> dict[tuple[str, str | None], list[float]]:
    """A verifier's scores under (name, None), NaN where it failed, and other numbers under (name, key)."""
    found = defaultdict(list)
    for episode in episodes:
        for name, outcome in episode.outcomes.items():
            for key, value in ((None, outcome.score), *outcome.extras.items()):
                if isinstance(value, float):
                    found[name, key].append(value)
    return found


def means(named_values: Iterable[tuple[str, float]]) -> dict[str, float]:
    """By name, over the values that are not NaN."""
    lists = defaultdict(list)
    for name, value in named_values:
        if math.isfinite(value):
            lists[name].append(value)
    return {name: fmean(values) for name, values in lists.items()}


def report_failures(episodes: Sequence[Episode], what: str, consequence: str, note: Note) -> None:
    """The commonest causes, each with a row. It is an error if no episode has a reward."""
    failed = [episode for episode in episodes if episode.cause]
    places = {episode.cause: episode.prompt.place for episode in reversed(failed)}
    causes = [
        f"\n  {count} x {cause}" + f". The first is of {places[cause]}" * bool(places[cause])
        for cause, count in Counter(episode.cause for episode in failed).most_common(MOST_CAUSES_SHOWN)
    ]
    if all(math.isnan(episode.reward) for episode in episodes):
        raise RunError(f"All {len(episodes)} {what} failed to be graded:{''.join(causes)}")
    if failed:
        note(f"{len(failed)} of {len(episodes)} {what} {consequence}:{''.join(causes)}")
