"""A command that may crash or hang, and whose output is kept whatever it does."""

import os
import resource
import signal
import subprocess
import tempfile
import time
from contextlib import suppress

_DUMP_S = 2


class Command:
    def __init__(self, arguments, variables):
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._read = 0
        self._process = subprocess.Popen(
            arguments,
            env=os.environ | variables | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            process_group=0,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._signal(signal.SIGKILL)
        self.status(_DUMP_S)  # a process that is stuck in a driver may never end
        self._output.close()

    def status(self, wait_s):
        """None while it runs."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(wait_s)

    def new_output(self):
        data = os.pread(
            self._output.fileno(), os.fstat(self._output.fileno()).st_size - self._read, self._read
        )
        self._read += len(data)
        return data.decode(errors="replace")

    def abort(self):
        """Each of its Python processes prints its stacks as it ends."""
        self._signal(signal.SIGABRT)
        time.sleep(_DUMP_S)

    def _signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
