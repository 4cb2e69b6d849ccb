"""Traces of the ranks, iterations and stage that profiler_config names."""

from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from torch.profiler import record_function

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.tracing import trace


class Profiler:
    """A trace runs from the first call of the chosen stage to the next call of another."""

    def __init__(self, config: Config, device: str, role: str, rank: int) -> None:
        self._settings, self._device, self._role, self._rank = config.profiler.integrated, device, role, rank
        self._root = Path(self._settings.profile_save_path or f"{config.run.save}/profile").expanduser()
        self._running: ExitStack | None = None
        self._iteration = self._traces = 0

    def begin_iteration(self, iteration: int) -> None:
        self.stop()
        self._iteration, self._traces = iteration, 0

    def stage(self, stage: str) -> AbstractContextManager[Any]:
        if self._settings.stage not in ("all", stage):
            self.stop()
        elif self._running is None and self._settings.covers(self._rank, self._iteration):
            self._traces += 1
            name = f"{self._role}_rank{self._rank}" + (f"_{self._traces}" if self._traces > 1 else "")
            self._running, folder = ExitStack(), self._root / f"iter_{self._iteration:07}"
            self._running.enter_context(trace(self._device, self._settings, folder, name))
        return record_function(stage)

    def stop(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None
