"""Everything that follows a run's metrics, besides the terminal and metrics.jsonl.

Once training has begun, nothing here may stop it: a failure becomes a note.
"""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from mindspeed_rl_port.config.schema import Config
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.tracking.history import read_metrics
from mindspeed_rl_port.tracking.report import Report
from mindspeed_rl_port.tracking.services import SERVICES, Service, open_service

SECONDS_BETWEEN_PAGES = 5
SHARE_OF_TIME = 0.01  # the most that writing them may take, as on a slow shared disk


class Monitor:
    def __init__(self, config: Config, folder: Path, note: Callable[[str], None]) -> None:
        self._note = note
        self._failing: set[str] = set()
        self._report = Report(folder)
        self._attempt("write report.html", self._report.write)
        self._next_page = 0.0
        self._services: list[Service] = []
        try:
            for name in SERVICES:
                if getattr(config.rl, f"use_{name}"):
                    self._services.append(open_service(name, config, folder))
        except UserError as error:
            self._finish(error)
            raise
        # Neither service can take back the iterations after a checkpoint, so a resumed run starts anew.
        for iteration, metrics in read_metrics(folder) if self._services else ():
            self._send(iteration, metrics)

    def log(self, iteration: int, metrics: Mapping[str, float]) -> None:
        """Called once the iteration is in the run folder."""
        for warning in self._report.add(iteration, metrics):
            self._note(f"Warning: {warning}")
        self._send(iteration, metrics)
        if (start := time.monotonic()) >= self._next_page:
            self._attempt("write report.html", self._report.write)
            self._next_page = start + max(SECONDS_BETWEEN_PAGES, (time.monotonic() - start) / SHARE_OF_TIME)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._attempt("write report.html", self._report.write)
        self._finish(error)

    def _send(self, iteration: int, metrics: Mapping[str, float]) -> None:
        for service in self._services:
            self._attempt(f"log to {service.name}", service.log, iteration, metrics)

    def _finish(self, error: BaseException | None) -> None:
        for service in self._services:
            self._attempt(f"close {service.name}", service.finish, error)

    def _attempt(self, action: str, function: Callable[..., object], *arguments: object) -> None:
        try:
            function(*arguments)
        except Exception as error:
            if action not in self._failing:
                self._note(f"Cannot {action}: {error}. The metrics are still in metrics.jsonl.")
            self._failing.add(action)
        else:
            self._failing.discard(action)
