"""Which metrics share a chart."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mindspeed_rl_port.tracking.charts import Chart, Series
from mindspeed_rl_port.tracking.display import REWARD_METRICS
from mindspeed_rl_port.tracking.history import Curve
from mindspeed_rl_port.tracking.run_log import RunLog

LINES_PER_CHART = 8  # as many as there are colours
CHARTS_PER_TOPIC = 3
COMPARED_PER_TOPIC = 12  # in a comparison the colours are the runs', so each metric takes a chart
_VERIFIER = r"(?:[^:]*:)?[^/]*"  # a built-in's name, or dir/file.py:name
# For each section of the page, its topics and their metrics. A metric belongs to the first that it matches.
# In a legend it goes by what the group `name` matched, with any `key`, or else by its whole name.
SECTIONS = {
    "Reward and evaluation": {
        "Reward": "|".join(REWARD_METRICS),
        "Reverse KL to the teacher (nats a token)": r"(distill|eval)/reverse_kl",
        "Evaluation": r"eval/(?!(loss|failed|turns|tool_calls)$)[^/]+(?<!_stderr)",
        "Failed samples": r"(reward|eval)/failed",
        "Reward by source": r"reward/source/(?P<name>.*)",
        "Evaluation by source": r"eval/score/(?P<name>.*)",
        r"Held-out \g<kind> by source": r"eval/(?P<kind>loss|accuracy|avg@\d+|pass@\d+)/(?P<name>.*)",
        "Reward by verifier": r"(?!eval/verifier/)(?P<name>.*)_rewards/mean",
        "Evaluation by verifier": rf"eval/verifier/(?P<name>{_VERIFIER})",
        "Verifiers' other numbers": rf"(?!eval/verifier/)(?P<name>{_VERIFIER})_rewards(?P<key>/.*)",
        "Verifiers' other numbers in evaluation": r"eval/verifier/(?P<name>.*)",
    },
    "Agent": {
        "Turns per episode": r"turns/(mean|max|min)|eval/turns",
        "Tool calls per episode": r"tool_calls/mean|eval/tool_calls",
        "Rounds of tool calls": r"tool_call_num/(mean|max|min)",
        "Tool errors": r"tool_errors/(mean|ratio)",
    },
    "Training": {
        "Loss": r"actor/loss|eval/loss",
        "Preference accuracy": r"rewards/accuracies",
        "Implicit rewards": r"rewards/(margins|chosen|rejected)",
        "KL": r"actor/(kl_loss|ppo_kl)",
        "Entropy": r"actor/entropy",
        "Response length (tokens)": r"response_length/(mean|max)",
        "Gradient norm": r"\w+/grad_norm",
        "Value loss": r"critic/vf_loss",
        "Cut off, flat and clipped (share)": (
            r"response_length/clip_ratio|reward/flat_groups|actor/pg_clipfrac"
        ),
        "Sampler against trainer (1 is equal)": r"rollout/logprob_error",
        "Routes that the trainer would change (share)": r"routing/(?P<name>.*)",
        "Learning rate": r"\w+/lr",
        "Seconds per iteration": r"timing/(all|rollout|update)",
    },
    "Stale samples and waiting": {
        "Staleness (versions)": r"staleness/(?P<name>mean|max)",
        "Stale, truncated and masked tokens (share)": r"staleness/ratio|importance/(truncated|masked)",
        "Importance weights (1 is fresh)": r"importance/(?P<name>ess|mean)",
        "Idle (share of the time)": r"idle/(?P<name>sampler|trainer)",
        "Groups in flight": r"rollout/groups_in_flight",
        "Tokens computed again": r"rollout/recomputed_tokens",
        "Sampler restarts": r"rollout/sampler_restarts",
    },
}
Topic = dict[str, str]  # each metric's name in a legend


class Section(NamedTuple):
    title: str
    charts: list[Chart]
    left_out: dict[str, int]  # how many metrics of each topic there was no room for


def draw_sections(runs: Sequence[RunLog], names: Sequence[str], compares: bool) -> Iterator[Section]:
    last = max(run.iteration for run in runs)
    room = COMPARED_PER_TOPIC if compares else CHARTS_PER_TOPIC * LINES_PER_CHART
    for heading, topics in _sort_into_topics(runs).items():
        section = Section(heading, [], {})
        for title, topic in topics.items():
            if len(topic) > room:
                section.left_out[title] = len(topic) - room
            shown = dict(list(topic.items())[:room])
            parts = _by_run(shown, runs, names) if compares else _by_metric(shown, runs[0])
            section.charts.extend(Chart(title, subtitle, series, last) for subtitle, series in parts)
        if section.charts:
            yield section


def _sort_into_topics(runs: Sequence[RunLog]) -> dict[str, dict[str, Topic]]:
    metrics = {name for run in runs for name, curve in run.curves.items() if not _is_no_failure(name, curve)}
    unplaced = dict.fromkeys(sorted(metrics, key=lambda name: (name != "eval/score", name)))
    sections: dict[str, dict[str, Topic]] = {heading: defaultdict(dict) for heading in SECTIONS}
    for heading, patterns in SECTIONS.items():
        for title, pattern in patterns.items():
            for match in filter(None, map(re.compile(pattern, re.DOTALL).fullmatch, list(unplaced))):
                parts = match.groupdict()
                legend = parts.get("name", match[0]) + parts.get("key", "")
                sections[heading][match.expand(title)][match[0]] = legend
                del unplaced[match[0]]
    return sections


def _is_no_failure(metric: str, curve: Curve) -> bool:
    return metric in ("reward/failed", "eval/failed", "rollout/sampler_restarts") and not curve.total


def _by_metric(topic: Topic, run: RunLog) -> Iterator[tuple[str, list[Series]]]:
    lines = [(legend, run.curves[metric]) for metric, legend in topic.items()]
    for start in range(0, len(lines), LINES_PER_CHART):
        part = lines[start : start + LINES_PER_CHART]
        yield "", [Series(legend, style, curve) for style, (legend, curve) in enumerate(part)]


def _by_run(topic: Topic, runs: Sequence[RunLog], names: Sequence[str]) -> Iterator[tuple[str, list[Series]]]:
    charts = defaultdict(list)
    for metric, legend in topic.items():
        # Each algorithm has its own name for the reward.
        subtitle = "score/mean" if metric in REWARD_METRICS else legend
        for style, (run, name) in enumerate(zip(runs, names, strict=True)):
            if metric in run.curves:
                charts[subtitle].append(Series(name, style, run.curves[metric]))
    for subtitle, series in charts.items():
        yield subtitle, sorted(series, key=lambda one: one.style)
