"""Everything that follows a run's metrics, besides the terminal and metrics.jsonl."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from mindspeed_rl_port.config.schema import Config


class Monitor:
    def __init__(self, config: Config, folder: Path, note: Callable[[str], None]) -> None: ...

    def log(self, iteration: int, metrics: Mapping[str, float]) -> None:
        """Called once the iteration is in the run folder."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None: ...
