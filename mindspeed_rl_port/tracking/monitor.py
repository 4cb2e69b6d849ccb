"""Everything that follows a run's metrics, besides the terminal and metrics.jsonl.

Once training has begun, nothing here may stop it: a failure becomes a note.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import Note, UserError, write_failure
from mindspeed_rl_port.storage.files import read_metrics
from mindspeed_rl_port.tracking.report import Report
from mindspeed_rl_port.tracking.services import SERVICES, Service, open_service
from mindspeed_rl_port.tracking.tensorboard import TensorBoard

SECONDS_BETWEEN_PAGES = 5
SHARE_OF_TIME = 0.01  # the most that writing them may take, as on a slow shared disk


class Monitor(AbstractContextManager["Monitor"]):
    def __init__(self, config: Config, folder: Path, note: Note, restarted: bool = False) -> None:
        """A service that cannot start is a UserError, unless the run has only `restarted` its workers."""
        self._note, self._folder = note, folder
        self._failing: set[str] = set()
        self._report: Report | None = None
        self._write_report()
        self._next_page = 0.0
        self._services: dict[str, Service | TensorBoard] = {}
        for name in (name for name in SERVICES if getattr(config.rl, f"use_{name}")):
            try:
                self._services[name] = open_service(name, config, folder)
            except UserError as error:
                if not restarted:
                    self._finish(error)
                    raise
                note(f"{error}\nTraining goes on without {name}.")
        if self._services:
            # Neither service can take back the iterations after a checkpoint, so a resumed run starts anew.
            with self._attempt("send the earlier iterations"):
                for iteration, metrics in read_metrics(folder):
                    self._send(iteration, metrics)
        if config.rl.use_tensorboard:  # it has the earlier iterations already
            self._services["tensorboard/"] = TensorBoard(folder)

    def log(self, iteration: int, metrics: Mapping[str, float]) -> None:
        """Called once the iteration is in the run folder."""
        with self._attempt("add to report.html"):
            for warning in self._report.add(iteration, metrics) if self._report else ():
                self._note(f"Warning: {warning}")
        self._send(iteration, metrics)
        if (start := time.monotonic()) >= self._next_page:
            self._write_report()
            self._next_page = start + max(SECONDS_BETWEEN_PAGES, (time.monotonic() - start) / SHARE_OF_TIME)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._write_report()
        self._finish(error)

    def _write_report(self) -> None:
        with self._attempt("write report.html"):
            self._report = self._report or Report(self._folder)
            self._report.write()

    def _send(self, iteration: int, metrics: Mapping[str, float]) -> None:
        for name, service in self._services.items():
            with self._attempt(f"log to {name}"):
                service.log(iteration, metrics)

    def _finish(self, error: BaseException | None) -> None:
        for name, service in self._services.items():
            with self._attempt(f"close {name}"):
                service.finish(error)

    @contextmanager
    def _attempt(self, action: str) -> Iterator[None]:
        """A failure is noted once, and again only after a success."""
        try:
            yield
            self._failing.discard(action)
        except (Exception, SystemExit) as error:
            if action not in self._failing:
                cause = write_failure(error)
                self._note(f"Cannot {action}: {cause}. The metrics are still in metrics.jsonl.")
            self._failing.add(action)
