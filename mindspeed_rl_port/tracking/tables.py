"""The report's tables. Most have a column or a row for each run."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mindspeed_rl_port.tracking.charts import number, with_error
from mindspeed_rl_port.tracking.display import REWARD_METRICS
from mindspeed_rl_port.tracking.history import Reading
from mindspeed_rl_port.tracking.run_log import STANDARD_ERROR, RunLog

Rows = dict[str, list[str]]  # each row's heading and its cells
NOT_SET, UNKNOWN = "not set", "unknown"


def run_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's name, with as many of its parents as tell it from the others."""
    names = []
    for folder in folders:
        others = [other.parts for other in folders if other != folder]
        least = 3 if folder.parent.name in ("evaluations", "previous") else 1  # these only have numbers
        endings = (folder.parts[-depth:] for depth in range(least, len(folder.parts) + 1))
        unique = next(end for end in endings if all(other[-len(end) :] != end for other in others))
        names.append(str(Path(*unique)))
    return names


def summary(runs: Sequence[RunLog]) -> Rows:
    """What at least one of the runs has."""
    facts = [_facts(run) for run in runs]
    rows = {heading: [of_run[heading] for of_run in facts] for heading in facts[0]}
    return {heading: cells for heading, cells in rows.items() if any(cells)}


def _facts(run: RunLog) -> dict[str, str]:
    planned = run.setting("megatron_training", "train_iters")
    reward = next((name for name in REWARD_METRICS if name in run.curves), "")
    best = run.curves["eval/score"].highest if "eval/score" in run.curves else None
    failed, seconds = run.curves.get("reward/failed"), run.curves.get("timing/all")
    return {
        "Algorithm": run.algorithm,
        "Iterations": f"{run.iteration} of {planned}" if planned and run.iteration else str(run.iteration),
        "Reward": _latest(run, reward),
        "Loss": "" if reward or "distill/reverse_kl" in run.curves else _latest(run, "actor/loss"),
        "Held-out score": _latest(run, "eval/score"),
        "Best held-out score": f"{_cell(best)} at {best.iteration}" if best and run.iteration else "",
        "Reverse KL": _latest(run, "distill/reverse_kl"),
        "Held-out reverse KL": _latest(run, "eval/reverse_kl"),
        "Held-out loss": _latest(run, "eval/loss"),
        "Response length": _latest(run, "response_length/mean"),
        "Failed samples": number(failed.total) if failed else "",
        "Training time": duration(seconds.total) if seconds else "",
    }


def held_out_scores(runs: Sequence[RunLog], compares: bool) -> tuple[list[int | None], Rows]:
    """Each run's latest evaluation, or a single run's first and latest. With the columns' iterations."""
    curves = [{n: curve for n, curve in run.curves.items() if _is_held_out(n)} for run in runs]
    columns = [{name: curve.latest for name, curve in of_run.items()} for of_run in curves]
    iterations = [max((reading.iteration for reading in c.values()), default=None) for c in columns]
    if not compares:
        first = {name: curve.first for name, curve in curves[0].items() if curve.first}
        if (start := min((reading.iteration for reading in first.values()), default=None)) != iterations[0]:
            columns, iterations = [first, *columns], [start, *iterations]
    rows = {}
    for name in sorted({name for column in columns for name in column}, key=_overall_first):
        readings = zip((column.get(name) for column in columns), iterations, strict=True)
        rows[name] = [_cell(r) if r and r.iteration == iteration else "" for r, iteration in readings]
    return iterations, {name: cells for name, cells in rows.items() if any(cells)}


def _is_held_out(metric: str) -> bool:
    return metric.startswith("eval/") and not STANDARD_ERROR.fullmatch(metric)


def _overall_first(metric: str) -> tuple[bool, bool, str]:
    return metric.count("/") > 1, not metric.startswith("eval/score"), metric


def latest_values(runs: Sequence[RunLog]) -> Rows:
    names = sorted({name for run in runs for name in run.curves})
    return {name: [_latest(run, name) for run in runs] for name in names}


def differing_settings(runs: Sequence[RunLog]) -> Rows:
    settings = [dict(_flattened(run.config)) for run in runs]
    rows = {}
    for key in dict.fromkeys(key for of_run in settings for key in of_run):
        values = [of_run.get(key) for of_run in settings if of_run]
        if any(value != values[0] for value in values):
            rows[key] = [setting_text(of_run.get(key)) if of_run else UNKNOWN for of_run in settings]

    def order(key: str) -> tuple[bool, bool]:
        """Another algorithm or release brings many keys of its own, which must not bury the rest."""
        in_extra_section = any(key.partition(".")[0] not in run.config for run in runs if run.config)
        return in_extra_section, len(set(rows[key]) - {NOT_SET, UNKNOWN}) < 2

    return {key: rows[key] for key in sorted(rows, key=order)}


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def setting_text(value: Any) -> str:
    if value is None:
        return NOT_SET
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def time_by_phase(run: RunLog) -> list[tuple[float, str]]:
    matches = filter(None, (re.fullmatch(r"timing/(?!all$)(\w+)", name) for name in run.curves))
    seconds = [(run.curves[match[0]].total, match[1]) for match in matches]
    return sorted((phase for phase in seconds if phase[0] > 0), reverse=True)


def tokens_by_rank(run: RunLog) -> list[tuple[int, float, float]]:
    """Each data-parallel rank's useful and computed tokens."""
    ranks = sorted(int(m[1]) for name in run.curves if (m := re.fullmatch(r"tokens/useful/dp(\d+)", name)))
    return [
        (rank, run.curves[f"tokens/useful/dp{rank}"].total, computed.total)
        for rank in ranks
        if (computed := run.curves.get(f"tokens/computed/dp{rank}")) and computed.total
    ]


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _latest(run: RunLog, metric: str) -> str:
    return _cell(run.curves[metric].latest) if metric in run.curves else ""


def _cell(reading: Reading) -> str:
    return with_error(reading.value, reading.error)
