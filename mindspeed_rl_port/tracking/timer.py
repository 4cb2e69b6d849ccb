"""Wall time by phase."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class PhaseTimer:
    """`with timer("rollout"):` adds to that phase's seconds. A phase inside another is a part of that one."""

    def __init__(self, on_phase: Callable[[str], None]) -> None:
        self._on_phase = on_phase
        self._seconds: dict[str, float] = {}
        self._is_timing = False
        self.phase = "start"  # the last one entered

    def enter(self, phase: str) -> None:
        """Names a phase without timing it."""
        self.phase = phase
        self._on_phase(phase)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        if self._is_timing:
            yield
            return
        self.enter(phase)
        self._is_timing, start = True, time.perf_counter()
        try:
            yield
        finally:
            self._is_timing = False
            self._seconds[phase] = self._seconds.get(phase, 0.0) + time.perf_counter() - start

    def pop(self) -> dict[str, float]:
        """The `timing/*` metrics of the phases that ended since the last pop."""
        seconds, self._seconds = self._seconds, {}
        return {f"timing/{phase}": value for phase, value in seconds.items()}
