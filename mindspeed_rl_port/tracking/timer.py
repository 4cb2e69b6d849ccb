"""Wall time by phase."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class PhaseTimer:
    """`with timer("rollout"):` adds to that phase's seconds. Phases may nest, as within "all"."""

    def __init__(self, on_phase: Callable[[str], None] | None = None) -> None:
        self._on_phase = on_phase
        self._seconds: dict[str, float] = {}
        self._watcher: Callable[[str], None] | None = None
        self.phase = "start"  # the last one entered

    def enter(self, phase: str) -> None:
        """Names a phase without timing it."""
        self.phase = phase
        for listener in (self._watcher, self._on_phase):
            if listener is not None:
                listener(phase)

    @contextmanager
    def watched_by(self, watcher: Callable[[str], None]) -> Iterator[None]:
        """`watcher` is called ahead of each phase, and may raise to prevent it."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self.enter(phase)
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[phase] = self._seconds.get(phase, 0.0) + time.perf_counter() - start

    def pop(self) -> dict[str, float]:
        """The `timing/*` metrics of the phases that ended since the last pop."""
        seconds, self._seconds = self._seconds, {}
        return {f"timing/{phase}": value for phase, value in seconds.items()}
