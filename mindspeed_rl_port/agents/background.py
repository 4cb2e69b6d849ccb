"""Keeps agents and samplers going on another thread, while the controller waits for the trainer."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

REST_SECONDS = 0.05


class Background:
    """Repeats `work`, which returns whether it found any. Only one thread at a time touches its state."""

    def __init__(self, work: Callable[[], bool] | None) -> None:
        self._work, self._stopping = work, threading.Event()
        self._thread = ThreadPoolExecutor(1, "episodes")
        self._running: Future[None] | None = None

    def start(self) -> None:
        if self._work:
            self._stopping.clear()
            self._running = self._thread.submit(self._repeat, self._work)

    def stop(self) -> None:
        """Waits for the step in hand, and raises what the work raised."""
        self._stopping.set()
        if running := self._running:
            self._running = None
            running.result()

    def close(self) -> None:
        self._stopping.set()
        self._thread.shutdown()

    def _repeat(self, work: Callable[[], bool]) -> None:
        while not self._stopping.is_set():
            if not work():
                self._stopping.wait(REST_SECONDS)
