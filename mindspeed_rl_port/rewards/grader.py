"""Scores responses in a pool of processes, each killed and replaced when its verifier hangs."""

import math
import os
import subprocess
import sys
import textwrap
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Pipe, wait
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.signals import shielding_children

_MOST_AUTOMATIC_WORKERS = 8
_SECONDS_BETWEEN_CHECKS = 0.2
# -P keeps the current folder off the import path, which is then the trainer's own.
_COMMAND = (sys.executable, "-u", "-P", "-m", "mindspeed_rl_port.rewards.worker")

# A verifier's index, a response, its label and its row.
_Request = tuple[int, str, str, dict[str, Any]]


@dataclass(frozen=True)
class Grades:
    reward: NDArray[np.float64]  # [samples], the weighted sum; NaN where any verifier failed
    scores: dict[str, NDArray[np.float64]]  # each verifier's unweighted [samples]; NaN where it failed
    failures: list[str]  # one cause per failed sample, in order


class _Worker:
    """One grading process. It is starting, idle, or busy with a job until a deadline."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.ready = False
        self.job: int | None = None
        self.deadline = math.inf
        self.connection, theirs = Pipe()
        # A new interpreter: a fork would copy torch and its threads, and multiprocessing reruns __main__.
        with theirs, shielding_children():
            self.process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno()), *names],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is the trainer's to handle.
            )

    def await_start(self) -> None:
        try:
            problem = self.connection.recv()
        except (EOFError, ConnectionError):
            problem = f"Loading {', '.join(self.names)} ended the process with exit code {self.stop()}."
        if problem is not None:
            raise UserError(f"rl_config.verifier_function: {problem}")
        self.ready = True

    def submit(self, job: int, request: _Request, timeout: float) -> bool:
        """Hand over a job. False if the process died while idle, which is not this sample's fault."""
        try:
            self.connection.send(request)
        except ConnectionError:
            self.stop()
            return False
        self.job, self.deadline = job, time.monotonic() + timeout
        return True

    def result(self, timeout: float) -> float | str | None:
        """The job's score or cause of failure, or None while it may still finish."""
        if self.connection.poll():
            self.job, self.deadline = None, math.inf
            try:
                outcome: float | str = self.connection.recv()
            except (EOFError, ConnectionError):
                outcome = f"died with exit code {self.stop()}"
            return outcome
        if time.monotonic() < self.deadline:
            return None
        self.stop()
        return f"gave no score within {timeout:g} s (rl_config.verifier_timeout)"

    def stop(self) -> int:
        if not self.connection.closed:
            self.connection.close()
            self.process.communicate(b"x")
        return self.process.returncode


class Grader:
    """Runs every verifier on every sample. `timeout` is in seconds, for one verifier on one sample."""

    def __init__(
        self, names: Sequence[str], weights: Sequence[float], parallel: int | None, timeout: float
    ) -> None:
        assert len(names) == len(weights)
        self._names = list(names)
        self._weights = np.array(weights, dtype=np.float64)
        self._size = parallel or min(os.cpu_count() or 1, _MOST_AUTOMATIC_WORKERS)
        self._timeout = timeout
        self._lock = threading.Lock()
        self._workers = [_Worker(self._names)]
        try:
            self._workers[0].await_start()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def grade(
        self,
        responses: Sequence[str],
        labels: Sequence[str],
        rows: Sequence[Mapping[str, Any]],
        check: Callable[[], None] = lambda: None,
    ) -> Grades:
        """`check` is called again and again while verifiers run, and may raise to give up on them."""
        requests = [
            (verifier, response, label, dict(row))
            for response, label, row in zip(responses, labels, rows, strict=True)
            for verifier in range(len(self._names))
        ]
        with self._lock:
            try:
                outcomes = self._run(requests, check)
            except BaseException:
                self.close()  # Answers still on their way would be taken for the next batch's.
                raise
        scores = np.full((len(responses), len(self._names)), np.nan)
        causes: dict[int, str] = {}
        for job, outcome in sorted(outcomes.items()):
            sample, verifier = divmod(job, len(self._names))
            if isinstance(outcome, str):
                cause = textwrap.shorten(outcome, 200, placeholder="...")
                causes.setdefault(sample, f"{self._names[verifier]} {cause}")
            else:
                scores[sample, verifier] = outcome
        if responses and len(causes) == len(responses):
            raise RunError(f"All {len(responses)} samples failed to be graded. The first: {causes[0]}")
        reward = (scores * self._weights).sum(axis=1)
        return Grades(reward, dict(zip(self._names, scores.T, strict=True)), list(causes.values()))

    def _run(self, requests: Sequence[_Request], check: Callable[[], None]) -> dict[int, float | str]:
        waiting = deque(range(len(requests)))
        outcomes: dict[int, float | str] = {}
        while len(outcomes) < len(requests):
            self._dispatch(waiting, requests)
            active = [worker for worker in self._workers if worker.job is not None or not worker.ready]
            pause = min((worker.deadline - time.monotonic() for worker in active), default=0.0)
            wait([worker.connection for worker in active], min(max(pause, 0.0), _SECONDS_BETWEEN_CHECKS))
            check()
            for worker in active:
                if (job := worker.job) is None:
                    if worker.connection.poll():
                        worker.await_start()
                elif (outcome := worker.result(self._timeout)) is not None:
                    outcomes[job] = outcome
        return outcomes

    def _dispatch(self, waiting: deque[int], requests: Sequence[_Request]) -> None:
        """Replace stopped workers, and give each idle one the next job."""
        self._workers = [worker for worker in self._workers if not worker.connection.closed]
        while waiting and len(self._workers) < self._size:
            self._workers.append(_Worker(self._names))
        for worker in self._workers:
            idle = worker.ready and worker.job is None
            if idle and waiting and worker.submit(waiting[0], requests[waiting[0]], self._timeout):
                waiting.popleft()
