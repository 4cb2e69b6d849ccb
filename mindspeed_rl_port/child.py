"""A child process that is a new interpreter, and never outlives its parent."""

import os
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

# Its input ends when the parent does. A thread of the child could not do this while another holds the GIL.
_GUARD = 'trap "" INT TERM HUP USR1 USR2; read -r _; kill -9 "-$0" 2>/dev/null'


class Child(subprocess.Popen[bytes]):
    """Runs `python -m module`. A fork would copy torch's threads, and multiprocessing reruns __main__."""

    def __init__(self, module: str, **streams: Any) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            super().__init__(
                # -P keeps the working folder off the import path, which is then the parent's own.
                [sys.executable, "-u", "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is the parent's to handle
                **streams,
            )
        guard = ["/bin/sh", "-c", _GUARD, str(self.pid)]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True)

    def stop(self) -> int:
        """Kills the child with its process group, and returns its exit code as a shell would."""
        if not self.connection.closed:
            self.kill()
            self._guard.communicate(b"\n")
            self.connection.close()
        code = self.wait()
        return code if code >= 0 else 128 - code


def parent_connection() -> Connection:
    """In a Child, the other end of its `connection`."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)
