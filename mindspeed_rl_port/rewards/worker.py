"""The grading process: `python -m mindspeed_rl_port.rewards.worker SOCKET_FD VERIFIER...`.

It splits in two. The child runs verifiers. The parent only waits on standard input, which ends when
the trainer closes it or dies, and then kills the child: a thread could not, while a verifier holds the GIL.
"""

import contextlib
import math
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rewards.verifiers import Verifier, load_verifier
from mindspeed_rl_port.signals import leave_to_controller


def serve(connection: Connection, names: Sequence[str]) -> None:
    """Send None when ready (or why not), then answer each request with a score or a failure's cause."""
    try:
        verifiers = [load_verifier(name) for name in names]
    except UserError as error:
        connection.send(str(error))
        return
    connection.send(None)
    while True:
        index, response, label, row = connection.recv()
        connection.send(_score(verifiers[index], response, label, row))


def _score(verifier: Verifier, response: str, label: str, row: Mapping[str, Any]) -> float | str:
    try:
        value = verifier(response, label, row)
    except (Exception, SystemExit) as error:
        return f"raised {type(error).__name__}: {error}"
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(value):
            return float(value)
    return f"returned {value!r}, not a finite number"


def _guard(child: int) -> int:
    """Wait for the trainer's word or death, end the child and all it started, and return its exit code."""
    os.read(0, 1)
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code >= 0 else 128 - code


def main() -> None:
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    if child := os.fork():
        os.close(descriptor)
        os._exit(_guard(child))
    os.setpgid(0, 0)
    leave_to_controller()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(descriptor), sys.argv[2:])


if __name__ == "__main__":
    main()
