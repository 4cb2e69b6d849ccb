"""Child processes, and the guard that clears up after this process if it is killed."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

# Its input ends when this process does. A child's thread could not see to that while another holds the GIL.
_WAIT_THEN_RUN = 'trap "" INT TERM HUP USR1 USR2; read -r _; "$@"'


class Guard(Popen[bytes]):
    """Runs `command` if this process ends inside the block, where a kill or a crash allows no cleanup."""

    def __init__(self, *command: str, stderr: int | None = DEVNULL) -> None:
        shell = ["/bin/sh", "-c", _WAIT_THEN_RUN, "sh", *command]
        super().__init__(shell, stdin=PIPE, stderr=stderr, env=_environment(), start_new_session=True)

    def __exit__(self, *exc_info: object) -> None:
        self.kill()
        self.communicate()


class Child(Popen[bytes]):
    """Runs `python -m module`. A fork would copy torch's threads, and multiprocessing reruns __main__."""

    def __init__(self, module: str, **streams: Any) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            super().__init__(
                module_command(module, str(theirs.fileno())),
                stdin=DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_environment(),
                start_new_session=True,  # Ctrl-C is the parent's to handle
                **streams,
            )
        self._guard = Guard("kill", "-9", f"-{self.pid}")

    def stop(self) -> int:
        """Kills the child with its process group, and returns its exit code as a shell would."""
        if not self.connection.closed:
            self.kill()
            self._guard.communicate(b"\n")  # a line sets it off too
            self.connection.close()
        code = self.wait()
        return code if code >= 0 else 128 - code


def parent_connection() -> Connection:
    """In a Child, the other end of its `connection`."""
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


@contextmanager
def guarded_folder(prefix: str) -> Iterator[str]:
    """A temporary folder that goes even if this process is killed."""
    temporary = tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
    with temporary as folder, Guard("rm", "-rf", folder):
        yield folder


def module_command(module: str, *arguments: str) -> list[str]:
    """-P keeps the working folder off the import path, which is then the parent's own."""
    return [sys.executable, "-u", "-P", "-m", module, *arguments]


def import_path() -> str:
    """A PYTHONPATH under which another process finds what this one does, an uninstalled checkout too."""
    return os.pathsep.join(map(os.path.abspath, sys.path))


def _environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": import_path()}
