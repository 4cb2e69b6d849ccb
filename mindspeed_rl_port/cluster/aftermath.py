"""What must still happen when this process is killed or crashes, and so runs no cleanup of its own."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Its input ends when this process does.
_WAIT_THEN_RUN = 'trap "" INT TERM HUP USR1 USR2; read -r _; exec "$@"'


@contextmanager
def if_killed(command: Sequence[str]) -> Iterator[None]:
    """Has `command` run if this process ends inside the block."""
    shell = ["/bin/sh", "-c", _WAIT_THEN_RUN, "sh", *command]
    with subprocess.Popen(shell, stdin=subprocess.PIPE, start_new_session=True) as waiter:
        try:
            yield
        finally:
            waiter.kill()
