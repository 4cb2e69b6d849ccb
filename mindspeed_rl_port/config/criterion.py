"""Which evaluation metric picks the best checkpoint."""

import math
from collections.abc import Container, Mapping
from typing import NamedTuple

from mindspeed_rl_port.config.schema.config import Config


class Criterion(NamedTuple):
    metric: str
    lower_is_better: bool
    fallback: "Criterion | None" = None  # for an evaluation that lacks the metric

    def __str__(self) -> str:
        return "-" * self.lower_is_better + self.metric

    def among(self, names: Container[str]) -> "Criterion":
        return self.fallback if self.fallback and self.metric not in names else self

    def score(self, metrics: Mapping[str, float]) -> float:
        """Higher is better. NaN without the metric."""
        metric, lower_is_better, _ = self.among(metrics)
        value = metrics.get(metric, math.nan)
        return -value if lower_is_better else value


def usual_criterion(config: Config) -> Criterion:
    """Only an evaluation shows whether an agent gives rewards."""
    if not config.on_policy:
        return Criterion("eval/loss", True)
    return Criterion(
        "eval/score", False, Criterion("eval/reverse_kl", True) if "teacher" in config.roles else None
    )


def criterion_of(config: Config) -> Criterion:
    if not (written := config.run.metric_for_best_checkpoint):
        return usual_criterion(config)
    name = written.removeprefix("-").removeprefix("eval/").removeprefix("eval_")  # the last is TRL's spelling
    is_a_cost = name.split("/")[0] in ("loss", "failed", "reverse_kl")
    return Criterion(f"eval/{name}", written.startswith("-") or is_a_cost)
