"""Scores responses in processes, each killed and replaced when its verifier hangs.

A pool of threads schedules the work, and each thread waits on one process. Process pools will not do: the
standard one and loky cannot end one task, and pebble (which is LGPL) leaves a killed verifier's own children
running, loses its workers to a scheduler's SIGTERM, and runs the user's script again in each of them.
"""

import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspeed_rl_port.child import Child
from mindspeed_rl_port.config.user_code import Portable
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.signals import shielding_children

_MOST_AUTOMATIC_WORKERS = 8
_SECONDS_BETWEEN_CHECKS = 0.2


@dataclass(frozen=True)
class Grades:
    reward: NDArray[np.float64]  # [samples], the weighted sum; NaN where any verifier failed
    scores: dict[str, NDArray[np.float64]]  # each verifier's unweighted [samples]; NaN where it failed
    failures: list[str]  # one cause per failed sample, in order


class Grader(AbstractContextManager["Grader"]):
    """Runs every verifier on every sample. `timeout` is in seconds, for one verifier on one sample."""

    def __init__(
        self, names: Sequence[str], weights: Sequence[float], parallel: int | None, timeout: float
    ) -> None:
        assert len(names) == len(weights)
        self._names, self._weights, self._timeout = list(names), np.array(weights, np.float64), timeout
        self._size = parallel or min(os.cpu_count() or 1, _MOST_AUTOMATIC_WORKERS)
        self._threads = futures.ThreadPoolExecutor(self._size)
        self._closing, self._wake_threads = Pipe(duplex=False)
        self._idle = [self._start()]  # so that a verifier that cannot load is refused at once

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Gives up on all work, and ends every process. A later `grade` starts new ones."""
        self._wake_threads.send(None)
        self._threads.shutdown(cancel_futures=True)
        while self._idle:
            self._idle.pop().stop()
        self._closing.recv()
        self._threads = futures.ThreadPoolExecutor(self._size)

    def grade(
        self,
        responses: Sequence[str],
        labels: Sequence[str],
        rows: Sequence[Mapping[str, Any]],
        check: Callable[[], None] = lambda: None,
    ) -> Grades:
        """`check` is called again and again while verifiers run, and may raise to give up on them."""
        try:
            jobs = [
                self._threads.submit(self._score, name, response, label, dict(row))
                for response, label, row in zip(responses, labels, rows, strict=True)
                for name in self._names
            ]
            outcomes = []
            for job in jobs:
                check()
                while futures.wait([job], _SECONDS_BETWEEN_CHECKS).not_done:
                    check()
                outcomes.append(job.result())  # raises at once if no process can start
        except BaseException:
            self.close()
            raise
        scores = np.full((len(responses), len(self._names)), np.nan)
        causes: dict[int, str] = {}
        for number, outcome in enumerate(outcomes):
            sample, verifier = divmod(number, len(self._names))
            if isinstance(outcome, str):
                cause = textwrap.shorten(outcome, 200, placeholder="...")
                causes.setdefault(sample, f"{self._names[verifier]} {cause}")
            else:
                scores[sample, verifier] = outcome
        if responses and len(causes) == len(responses):
            raise RunError(f"All {len(responses)} samples failed to be graded. The first: {causes[0]}")
        reward = (scores * self._weights).sum(axis=1)
        return Grades(reward, dict(zip(self._names, scores.T, strict=True)), list(causes.values()))

    def _score(self, *request: Any) -> Any:
        """The score, or the cause of failure."""
        process = self._take_process()
        outcome = self._ask(process, request, self._timeout)
        self._idle.append(process)
        return outcome

    def _take_process(self) -> Child:
        with suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:  # its death is not this sample's fault
                process.stop()
            return process
        return self._start()

    def _start(self) -> Child:
        with shielding_children():
            process = Child("mindspeed_rl_port.rewards.worker")
        if problem := self._ask(process, list(map(Portable, self._names)), None):
            subject = "" if process.returncode is None else f"Loading {', '.join(self._names)}, a process "
            process.stop()
            raise UserError(f"rl_config.verifier_function: {subject}{problem}")
        return process

    def _ask(self, process: Child, request: object, timeout: float | None) -> Any:
        """The process's reply. Without one the process is stopped, and this returns why."""
        try:
            process.connection.send(request)
            if process.connection in wait([process.connection, self._closing], timeout):
                return process.connection.recv()
        except (EOFError, ConnectionError):
            return f"died with exit code {process.stop()}"
        except BaseException:
            process.stop()
            raise
        process.stop()
        return f"gave no score within {self._timeout:g} s (rl_config.verifier_timeout)"
