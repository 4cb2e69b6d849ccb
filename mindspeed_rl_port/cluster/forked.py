"""CPU ranks forked from a server that has already imported torch, so a group starts almost at once."""

import functools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
from contextlib import ExitStack
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from mindspeed_rl_port.child import Guard, import_path
from mindspeed_rl_port.cluster.group import LOOPBACK_ENVIRONMENT, Factory, environment, file_store
from mindspeed_rl_port.cluster.pipes import PipeGroup, answer_until_closed
from mindspeed_rl_port.cluster.remote import Rank

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# A process with a thread pool cannot fork. Nor can one that has started CUDA, which importing Megatron does
# wherever it sees a GPU.
FORKABLE = {**ONE_THREAD, "CUDA_VISIBLE_DEVICES": ""}
CONTEXT = multiprocessing.get_context("forkserver")


class ForkedGroup(PipeGroup):
    """Ranks of one thread each."""

    def _start_ranks(self, cleanup: ExitStack) -> str:
        _start_server(self._factory)
        init_method = cleanup.enter_context(file_store())
        self._connections = []
        self._processes: list[BaseProcess] = []
        cleanup.callback(self._end_ranks)
        variables = os.environ | LOOPBACK_ENVIRONMENT | FORKABLE
        for rank in range(self.size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_run_rank, args=(rank, theirs, variables), daemon=True)
            with theirs:
                process.start()
            self._connections.append(cleanup.enter_context(ours))
            self._processes.append(process)
        cleanup.enter_context(Guard("kill", "-9", *(str(process.pid) for process in self._processes)))
        return init_method

    def _end_ranks(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
            process.close()

    def _cause_of_death(self, rank: int) -> str:
        process = self._processes[rank]
        process.join(timeout=5)
        if process.exitcode is not None and process.exitcode < 0:
            return f"killed by {signal.Signals(-process.exitcode).name}."
        return f"exit code {process.exitcode}."


def _start_server(factory: Factory) -> None:
    """The first group decides what the server imports. It skips a module that it cannot find."""
    while isinstance(factory, functools.partial):
        factory = factory.func
    CONTEXT.set_forkserver_preload(["torch", __name__, "mindspeed_rl_port.engine.worker", factory.__module__])
    # Python 3.11 does not pass sys.path on to the server.
    # Ranks are ended by a signal, which would lose buffered output.
    with environment({**FORKABLE, "PYTHONPATH": import_path(), "PYTHONUNBUFFERED": "1"}):
        multiprocessing.forkserver.ensure_running()


def _run_rank(rank: int, connection: Connection, variables: dict[str, str]) -> None:
    # The server's environment dates from the first group; the controller's may have changed since.
    os.environ.update(variables, LOCAL_RANK=str(rank))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the controller's to handle
    multiprocessing.current_process().daemon = False  # a worker may start processes of its own
    answer_until_closed(Rank(rank), connection)
