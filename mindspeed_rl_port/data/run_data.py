"""A run's examples, and the one that is due at each position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.data.examples import Totals
from mindspeed_rl_port.data.order import batch_indices, mixed_indices


@dataclass(frozen=True)
class Splits:
    train: Sequence[Any]  # examples, all of one type. The data sets lie one after another
    valid: Sequence[Any]
    sizes: list[int]  # how many of `train` each data set gave
    train_totals: Totals
    valid_totals: Totals
    summary: list[str]  # for the user: the files and columns that were used, and one row
    notices: list[str]  # for the user: rows dropped, cut or unused, and columns passed over
    media: list[str]  # for the user: each column that holds images, video or audio, and in how many rows

    @property
    def sources(self) -> list[str]:
        """Those of the training examples."""
        return list(self.train_totals.sources)

    @property
    def longest(self) -> int:
        return max(self.train_totals.longest, self.valid_totals.longest)

    def at(self, position: int, count: int, config: Config) -> list[Any]:
        """The training examples that follow the first `position` of the run."""
        draw = position, count, config.run.seed, not config.data.no_shuffle
        weights = config.data.data_weights
        rows = mixed_indices(self.sizes, weights, *draw) if weights else batch_indices(len(self.train), *draw)
        return [self.train[row] for row in rows]
