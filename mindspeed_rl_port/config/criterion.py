"""Which evaluation metric picks the best checkpoint."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from mindspeed_rl_port.config.schema.config import Config


class Criterion(NamedTuple):
    metric: str
    lower_is_better: bool

    def __str__(self) -> str:
        return "-" * self.lower_is_better + self.metric

    def score(self, metrics: Mapping[str, float]) -> float:
        """Higher is better. NaN without the metric."""
        value = metrics.get(self.metric, math.nan)
        return -value if self.lower_is_better else value


def usual_criterion(config: Config) -> Criterion:
    return Criterion("eval/score", False) if config.on_policy else Criterion("eval/loss", True)


def criterion_of(config: Config) -> Criterion:
    if not (written := config.run.metric_for_best_checkpoint):
        return usual_criterion(config)
    name = written.removeprefix("-").removeprefix("eval/").removeprefix("eval_")  # the last is TRL's spelling
    return Criterion(f"eval/{name}", written.startswith("-") or name.split("/")[0] in ("loss", "failed"))
