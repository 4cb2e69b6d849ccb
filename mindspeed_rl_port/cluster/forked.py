"""CPU ranks forked from a server that has already imported torch, so a group starts almost at once."""

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import threading
from contextlib import ExitStack
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from mindspeed_rl_port.cluster.group import (
    LOOPBACK_ENVIRONMENT,
    Factory,
    environment,
    file_store,
    import_path,
)
from mindspeed_rl_port.cluster.pipes import PipeGroup, answer_until_closed
from mindspeed_rl_port.cluster.remote import Rank
from mindspeed_rl_port.cluster.watch import Watched

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# Importing Megatron starts CUDA wherever it sees a GPU, and a process that has started it cannot fork.
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
CONTEXT = multiprocessing.get_context("forkserver")


class ForkedGroup(PipeGroup):
    """Ranks of one thread each. A call that takes longer than timeout_s raises RunError."""

    def __init__(self, factory: Factory, size: int, timeout_s: float | None = None) -> None:
        _start_server(factory)
        self._connections = []
        self._processes: list[BaseProcess] = []
        super().__init__(factory, size, timeout_s)

    def _start_ranks(self, cleanup: ExitStack) -> str:
        init_method = cleanup.enter_context(file_store())
        cleanup.callback(self._end_ranks)
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            variables = {
                **os.environ,
                **LOOPBACK_ENVIRONMENT,
                **ONE_THREAD,
                **NO_GPU,
                "LOCAL_RANK": str(rank),
            }
            process = CONTEXT.Process(target=_run_rank, args=(rank, theirs, variables), daemon=True)
            with theirs:
                process.start()
            self._connections.append(ours)
            self._processes.append(process)
        return init_method

    def _end_ranks(self) -> None:
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.join()
            process.close()
            connection.close()

    def _cause_of_death(self, rank: int) -> str:
        process = self._processes[rank]
        process.join(timeout=5)
        if process.exitcode is not None and process.exitcode < 0:
            return f"killed by {signal.Signals(-process.exitcode).name}."
        return f"exit code {process.exitcode}."


def _start_server(factory: Factory) -> None:
    """The first group decides what the server imports. It skips a module that it cannot find."""
    while isinstance(factory, functools.partial | Watched):
        factory = factory.func
    CONTEXT.set_forkserver_preload(["torch", __name__, "mindspeed_rl_port.engine.worker", factory.__module__])
    # A process with a thread pool cannot fork. Python 3.11 does not pass sys.path on to the server.
    # Ranks are ended by a signal, which would lose buffered output.
    with environment({**ONE_THREAD, **NO_GPU, "PYTHONPATH": import_path(), "PYTHONUNBUFFERED": "1"}):
        multiprocessing.forkserver.ensure_running()


def _run_rank(rank: int, connection: Connection, variables: dict[str, str]) -> None:
    # The server's environment dates from the first group; the controller's may have changed since.
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the controller's to handle
    multiprocessing.current_process().daemon = False  # a worker may start processes of its own
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    answer_until_closed(Rank(rank), connection)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
