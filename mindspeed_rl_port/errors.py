"""Errors that the command line shows without a traceback, and how to tell the causes of others."""

import re
import signal
from collections.abc import Callable, Sequence
from typing import Any

Note = Callable[[str], None]  # tells the user something that is no error
# The allocators of the CPU, CUDA, Ascend and C++ raise different types.
OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc", re.I)
# ENOSPC and EDQUOT by their text, since that is all that tokenizers and safetensors keep of them.
_DISK_FULL = re.compile(r"No space left on device|quota exceeded", re.I)


class UserError(Exception):
    """A mistake in a config, a file or a command. The message gives its place and a fix."""


class RunError(Exception):
    """A run that started and cannot go on. The message gives the cause."""


class WorkerDiedError(RunError):
    """A rank's process is gone. New workers may well get further."""

    may_be_memory = True  # false once another cause is known


class OutOfMemoryError(RunError):
    """A rank could not allocate memory."""


class Stopped(BaseException):
    """A scheduler's signal or Ctrl-C ended the run."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
        self.exit_status = 128 + signal_number


def show(value: Any) -> str:
    """A value as a user writes it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(show(item) for item in value)}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def fail_on(problems: Sequence[str]) -> None:
    if problems:
        raise UserError("\n".join(dict.fromkeys(problems)))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))


def is_disk_full(error: BaseException) -> bool:
    """torch's zip writer hides the system's error behind one of its own, so earlier errors count too."""
    if _DISK_FULL.search(str(error)):
        return True
    return error.__context__ is not None and is_disk_full(error.__context__)


def write_failure(error: BaseException) -> str:
    """The cause of a failed write, to follow a colon in a message."""
    if is_disk_full(error) and "the disk is full" not in str(error):
        return f"the disk is full ({error})"
    return str(error)
