"""When a run must stop before its last iteration: on a signal, or ahead of a deadline."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import Stopped
from mindspeed_rl_port.signals import SCHEDULER_SIGNALS, handle

CLEANUP_WAIT_S = 10


def how_to_resume(config: Config) -> str:
    if config.run.resume == "never":
        return "To resume the run, run again without resume=never, which would start over."
    return "The same command resumes the run."


class Abandoned(BaseException):
    """Leaves work that has changed no weight, so that the run can save what came before it."""


class Stopping(ExitStack[None]):
    """A signal raises Stopped at once, except inside `deferred`. There only a second Ctrl-C does."""

    def __init__(self, minutes: float | None) -> None:
        super().__init__()
        self.signal: int | None = None
        self._deferring = False
        self._may_abandon: Callable[[], bool] = lambda: True
        self._end = None if minutes is None else time.monotonic() + 60 * minutes
        self._longest = {"iteration": 0.0, "save": 0.0}
        self._guessed_save_s = min(300.0, 6 * (minutes or 0))  # a tenth of the time, until one is measured
        nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
        handle({signal.SIGINT, *SCHEDULER_SIGNALS} - nohup, self._handle, self)

    @contextmanager
    def deferred(self, may_abandon: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """`may_abandon` says whether the work in hand can still be left undone."""
        self._deferring, self._may_abandon = True, may_abandon
        try:
            yield
        finally:
            self._deferring = False

    def raise_if_signalled(self) -> None:
        if self.signal is not None:
            raise Stopped(self.signal)

    def abandon_if_signalled(self) -> None:
        if self.signal is not None and self._may_abandon():
            raise Abandoned

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """For cleanup that may hang. After a signal, the process exits rather than wait long for it."""
        if self.signal is None:
            yield
            return
        timer = threading.Timer(CLEANUP_WAIT_S, _exit_now, [Stopped(self.signal)])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.note_time(what, time.monotonic() - start)

    def note_time(self, what: str, seconds: float) -> None:
        self._longest[what] = max(self._longest[what], seconds)

    def out_of_time(self, is_saving: bool) -> bool:
        """Whether one more iteration and a save, both slower than any so far, might pass the deadline."""
        save = self._longest["save"] or self._guessed_save_s
        needed = 1.5 * (max(self._longest["iteration"], save * is_saving) + save)  # one save follows another
        return self._end is not None and time.monotonic() + needed > self._end

    def _handle(self, number: int, frame: object) -> None:
        first = self.signal is None
        # Launchers often pass one signal on twice, and the second must not cut the save or cleanup short.
        if not first and number != signal.SIGINT:
            return
        self.signal = number
        if not (first and self._deferring):
            raise Stopped(number)
        _say("\nSaving and stopping. Ctrl-C stops at once, without saving.")


def _exit_now(stop: Stopped) -> None:
    _say(f"{stop} The workers did not close within {CLEANUP_WAIT_S} s, so the run left without them.")
    os._exit(stop.exit_status)


def _say(line: str) -> None:
    """Without the stream's buffer, which the interrupted code may be using."""
    with suppress(OSError, AttributeError):  # the signal may have ended the terminal or `tee` too
        os.write(sys.stderr.fileno(), f"{line}\n".encode())
