"""Schedulers signal every process of a job at once. The controller needs the others in order to save."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

SCHEDULER_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def handle(numbers: Iterable[int], handler: Callable[[int, object], None], cleanup: ExitStack) -> None:
    """Until cleanup. Python gives signals to the main thread alone, so in another this does nothing."""
    for number in numbers if threading.current_thread() is threading.main_thread() else ():
        before = signal.signal(number, handler)
        cleanup.callback(signal.signal, number, signal.SIG_DFL if before is None else before)


@contextmanager
def shielding_children() -> Iterator[None]:
    """Processes started inside have these signals blocked, whatever handlers they set. So do theirs."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SCHEDULER_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def leave_to_controller() -> None:
    """This process outlives these signals. Those that it starts do not, so it can still terminate them."""
    for number in SCHEDULER_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN or a mask, a handler ends at exec
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SCHEDULER_SIGNALS)
    os.register_at_fork(after_in_child=_restore_defaults)


def _restore_defaults() -> None:
    for number in SCHEDULER_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
