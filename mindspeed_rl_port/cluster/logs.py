"""A file for all that each rank writes. `python -m` this with a file to show the end of one."""

import ctypes
import faulthandler
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, TextIO

from mindspeed_rl_port.child import Guard, module_command
from mindspeed_rl_port.errors import OUT_OF_MEMORY
from mindspeed_rl_port.tracking.display import BestEffortStream, printable

TAIL_BYTES, TAIL_LINES, LONGEST_LINE, FRAMES_SHOWN = 256 * 2**10, 30, 400, 3
_STARTED = "--- msrl: started"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A frame as Python, torch and Ray print one. A crash prints enough of them to push its cause out of sight.
_FRAME = re.compile(r'\s+File ".*", line \d+ in |frame #\d+|(\[.*\] logging\.cc:\d+: )?(PC:)?\s+@ ')
LAST_WORDS = 3  # lines
_CAUSE = re.compile(r"error|fatal|abort|assert|fail|terminate called|NCCL WARN", re.I)
_STREAMS = {1: ("stdout", redirect_stdout), 2: ("stderr", redirect_stderr)}


def open_log(file: Path) -> TextIO:
    """Each start of a rank adds to its file, below a line that says when and where."""
    file.parent.mkdir(exist_ok=True)  # not its parents: a node that lacks the run folder must say so
    log = file.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    when = datetime.now().astimezone().isoformat(" ", "seconds")
    where = f"{socket.gethostname()}, process {os.getpid()}, local rank {os.environ.get('LOCAL_RANK', 0)}"
    log.write("\n" * (log.tell() > 0) + f"{_STARTED} {when} on {where}\n")
    return log


def send_output_to(log: TextIO) -> None:
    """For a process that is only a rank. Native libraries write straight to the descriptors."""
    for descriptor, (name, _) in _STREAMS.items():
        os.dup2(log.fileno(), descriptor)
        setattr(sys, name, BestEffortStream(log))
    faulthandler.enable(log, all_threads=False)


def tail(file: Path) -> list[str]:
    """The last lines since the rank started, as printable text."""
    try:
        with file.open("rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - TAIL_BYTES))
            text = stream.read().decode(errors="backslashreplace")
    except OSError:
        return []
    latest = _COLOUR.sub("", re.split(f"(?m)^{_STARTED} .*\n", text)[-1])
    shown: list[str] = []
    lines = filter(str.strip, re.split(r"[\r\n]", latest))
    for are_frames, group in groupby(lines, lambda line: bool(_FRAME.match(line))):
        run = list(group)
        shown += [*run[:FRAMES_SHOWN], "  ..."] if are_frames and len(run) > FRAMES_SHOWN else run
    return [
        printable(line[:LONGEST_LINE]) + " [...]" * (len(line) > LONGEST_LINE) for line in shown[-TAIL_LINES:]
    ]


def may_have_run_out_of_memory(file: Path) -> bool:
    """The kernel kills without a word, so a process that names another cause had one."""
    lines = tail(file)
    if OUT_OF_MEMORY.search("\n".join(lines)):
        return True
    crashed = any("Fatal Python error" in line for line in lines)
    return not (crashed or _CAUSE.search("\n".join(lines[-LAST_WORDS:])))


def ending(file: Path) -> str:
    """What to add to an error: nothing, if the rank was silent."""
    lines = tail(file)
    return "\n  | ".join([f"\nThe end of {file}:", *lines]) if lines else ""


@contextmanager
def own_terminal() -> Iterator[None]:
    """Moves the controller's output off descriptors 1 and 2, which a rank in its process borrows."""
    with ExitStack() as stack:
        for descriptor, (name, redirect) in _STREAMS.items():
            stream = getattr(sys, name)
            if stream is not None and stream is getattr(sys, f"__{name}__"):
                # It is not closed here, since a library's logger may have kept it.
                copy = os.fdopen(os.dup(descriptor), "w", 1, stream.encoding, stream.errors)
                stack.enter_context(redirect(copy))
        yield


def open_shared_log(file: Path, cleanup: ExitStack) -> TextIO:
    """For a rank in the controller's process, whose crash leaves no controller to show its cause."""
    log = cleanup.enter_context(open_log(file))
    cleanup.enter_context(Guard(*module_command(__name__, str(file)), stderr=None))
    if not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)
        cleanup.callback(faulthandler.disable)
    return log


@contextmanager
def capturing(log: TextIO | None) -> Iterator[None]:
    """This process's output goes to `log`, if there is one. What Python prints reaches the terminal too."""
    with ExitStack() as stack:
        for descriptor, (name, redirect) in _STREAMS.items():
            if log and getattr(sys, f"__{name}__"):  # one closed at launch may be some other file now
                stack.callback(os.close, terminal := os.dup(descriptor))
                stack.callback(os.dup2, terminal, descriptor)
                os.dup2(log.fileno(), descriptor)
                stack.enter_context(redirect(_Copied(getattr(sys, name) or log, log)))
        stack.callback(ctypes.CDLL(None).fflush, None)  # C's own buffers
        yield


class _Copied(BestEffortStream):
    def __init__(self, stream: TextIO, log: TextIO) -> None:
        super().__init__(stream)
        self._log = log

    def write(self, text: str) -> Any:
        if self._stream is not self._log:
            with suppress(OSError, ValueError):  # the disk is full, or a logger outlived the rank
                self._log.write(text)
        return super().write(text)


if __name__ == "__main__":
    if end := ending(Path(sys.argv[1])):
        print(f"Error: Rank 0 died, and with it the controller.{end}", file=sys.stderr)
