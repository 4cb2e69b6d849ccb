"""The processes in which verifiers run. One that hangs is killed, and another takes its place.

Process pools will not do: the standard one and loky cannot end one task, and pebble (which is LGPL) leaves a
killed verifier's own children running, loses its workers to a scheduler's SIGTERM, and runs the user's script
again in each of them.
"""

import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from itertools import count
from typing import Any

from mindspeed_rl_port.child import Child
from mindspeed_rl_port.config.user_code import Portable
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rewards.forms import Traits
from mindspeed_rl_port.signals import shielding_children

_SECONDS_BETWEEN_LOOKS = 0.2


class DiedError(Exception):
    """A process ended before it replied."""


class Process:
    """Any number of threads may ask it at once."""

    def __init__(self) -> None:
        with shielding_children():
            self._child = Child("mindspeed_rl_port.rewards.worker")
        self.traits: dict[str, Traits] = {}
        self._replies: dict[int, Future[Any]] = {}
        self._tickets, self._sending = count(), threading.Lock()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, request: object, seconds: float | None) -> Any:
        """Raises DiedError, or TimeoutError once it has killed a process that was late."""
        reply: Future[Any] = Future()
        with self._sending:
            if self._child.connection.closed:
                raise self._death()
            self._replies[ticket := next(self._tickets)] = reply
            with suppress(ConnectionError):  # the reader then says how it ended
                self._child.connection.send((ticket, request))
        try:
            return reply.result(seconds)
        except TimeoutError:
            self.stop()
            raise

    def stop(self) -> None:
        self._kill()
        self._reader.join()

    def _kill(self) -> None:
        if not self._child.connection.closed:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _read(self) -> None:
        connection = self._child.connection
        with suppress(EOFError, OSError):
            # A process that the verifier forked may keep the connection open.
            while (is_ready := connection.poll(_SECONDS_BETWEEN_LOOKS)) or self.is_alive:
                if is_ready:
                    ticket, reply = connection.recv()
                    self._replies.pop(ticket).set_result(reply)
        self._kill()  # which frees a thread that is stuck in sending
        with self._sending:
            death = self._death()
            for waiting in self._replies.values():
                waiting.set_exception(death)

    def _death(self) -> DiedError:
        return DiedError(f"died with exit code {self._child.stop()}")


class Pool:
    """Starts processes as they are needed, each with every verifier loaded."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(map(Portable, names))
        self._started: list[Process] = []
        self._idle: list[Process] = []
        self._shared: dict[str, Process] = {}
        self._starting, self._sharing = threading.Lock(), threading.Lock()
        self.closed = threading.Event()

    def take(self) -> Process:
        """For the caller alone, until it is given back."""
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_alive:  # its death is not the next sample's fault
                process.stop()
            return process
        return self._start()

    def give_back(self, process: Process) -> None:
        self._idle.append(process)

    def shared_by_calls_of(self, name: str) -> Process:
        with self._sharing:
            if name not in self._shared or not self._shared[name].is_alive:
                self._shared[name] = self.take()
            return self._shared[name]

    def close(self) -> None:
        with self._starting:
            self.closed.set()
        for process in self._started:
            process.stop()

    def _start(self) -> Process:
        with self._starting:
            if self.closed.is_set():
                raise CancelledError
            process = Process()
            self._started = [*(other for other in self._started if other.is_alive), process]
        try:
            loaded = process.ask(self._names, None)
        except DiedError as death:
            loaded = f"Loading {', '.join(self._names)}, a process {death}"
        if isinstance(loaded, str):
            process.stop()
            raise UserError(f"rl_config.verifier_function: {loaded}")
        process.traits = loaded
        return process
