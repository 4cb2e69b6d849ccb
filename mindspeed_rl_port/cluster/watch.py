"""Show what ranks wrote when a call fails, and where they stand when it does not end."""

import faulthandler
import os
import re
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from mindspeed_rl_port.cluster.logs import ending, open_log, open_shared_log, send_output_to
from mindspeed_rl_port.errors import UserError, write_failure

DUMP_WAIT_S = 2.0  # a rank's clock starts a little after the controller's
MOST_LOGS_SHOWN = 3
_ADVICE = "If the step is only slow, raise megatron_training.hang_timeout_minutes."


@dataclass(frozen=True)
class Watch:
    """The files through which a controller follows one group's ranks."""

    timeout_s: float  # of a call
    stacks: Path  # a folder
    logs: Path  # a folder
    log_prefix: str

    def log_file(self, rank: int) -> Path:
        return self.logs / f"{self.log_prefix}rank_{rank}.log"

    def take_process(self, rank: int) -> None:
        """For a rank that has a process to itself."""
        with _writing(rank):
            send_output_to(open_log(self.log_file(rank)))

    def share_process(self, cleanup: ExitStack) -> TextIO:
        """For rank 0 in the controller's process."""
        with _writing(0):
            return open_shared_log(self.log_file(0), cleanup)

    @contextmanager
    def on_rank(self, rank: int) -> Iterator[None]:
        """faulthandler needs neither the interpreter's lock nor a way to the controller."""
        with _writing(rank):
            descriptor = os.open(self.stacks / str(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        flusher = threading.Timer(self.timeout_s + DUMP_WAIT_S / 4, _flush, [descriptor, 2])
        try:
            with _dumping_stacks(self.timeout_s, descriptor, flusher, then_exit=False):
                yield
        except Exception:
            _flush(2)
            raise

    def in_controller(self, method: str) -> AbstractContextManager[None]:
        """Nothing can take the controller's thread back from a call, so the process ends."""
        message = f"Error: Rank 0 did not finish `{method}` within {self.timeout_s:g} s. {_ADVICE}\n"
        terminal = os.dup(2)  # the rank's log is about to take its place
        herald = threading.Timer(self.timeout_s, os.write, [terminal, message.encode()])
        return _dumping_stacks(self.timeout_s + DUMP_WAIT_S, terminal, herald, then_exit=True)

    def report(self, late: Sequence[int], size: int) -> str:
        """Ranks that stand in one place are shown together."""
        places: dict[str, list[int]] = defaultdict(list)
        for rank in range(size):
            places[self._stack(rank) if rank in late else "finished the call."].append(rank)
        # One log for each place, those of the fewest ranks first: the others are waiting for them.
        groups = sorted((ranks for ranks in places.values() if ranks[0] in late), key=len)
        logs = [next(filter(None, (ending(self.log_file(r)) for r in ranks)), "") for ranks in groups]
        stacks = [f"Ranks {ranks}: {place}" for place, ranks in places.items()]
        return "\n".join([_ADVICE, *stacks]) + "".join([log for log in logs if log][:MOST_LOGS_SHOWN])

    def _stack(self, rank: int) -> str:
        file = self.stacks / str(rank)
        threads = re.split(r"Thread 0x.*\n", file.read_text(errors="replace") if file.exists() else "")[1:]
        if not threads:
            return "no stack. The process is frozen, or its node is out of reach."
        # A deep stack is cut off before our own frames. The main thread comes last.
        ours = next((stack for stack in threads if " in answer\n" in stack), threads[-1])
        frames = re.split(r'  File ".*remote\.py"', ours)[0]
        return f"most recent call first\n{frames.rstrip()}"


@contextmanager
def _dumping_stacks(
    after_s: float, descriptor: int, timer: threading.Timer, then_exit: bool
) -> Iterator[None]:
    """The end of the block cancels both the dump and `timer`, and closes `descriptor`."""
    timer.daemon = True
    timer.start()
    faulthandler.dump_traceback_later(after_s, file=descriptor, exit=then_exit)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        timer.cancel()
        os.close(descriptor)


@contextmanager
def _writing(rank: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Rank {rank} on {socket.gethostname()} cannot write to the run folder: {write_failure(error)}. "
            "Set megatron_training.save to a folder that every node shares."
        ) from error


def _flush(*descriptors: int) -> None:
    """On NFS the controller would not see them yet."""
    for descriptor in descriptors:
        with suppress(OSError):
            os.fsync(descriptor)
