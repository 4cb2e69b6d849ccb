"""Show where ranks stand when a call does not end."""

import faulthandler
import os
import re
import socket
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_rl_port.cluster.group import Factory
from mindspeed_rl_port.errors import UserError

DUMP_WAIT_S = 2.0  # a rank's clock starts a little after the controller's
_ADVICE = "If the step is only slow, raise megatron_training.hang_timeout_minutes."


@dataclass(frozen=True)
class Watched:
    """A factory whose ranks write their stacks to `folder` when a call takes over `timeout_s`."""

    func: Factory
    timeout_s: float
    folder: Path

    def __call__(self, rank: int, world_size: int, init_method: str) -> Any:
        return self.func(rank, world_size, init_method)

    @contextmanager
    def on_rank(self, rank: int) -> Iterator[None]:
        """faulthandler needs neither the interpreter's lock nor a way to the controller."""
        try:
            descriptor = os.open(self.folder / str(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        except OSError as error:
            raise UserError(
                f"Rank {rank} on {socket.gethostname()} cannot write to the run folder: {error}. "
                "Set megatron_training.save to a folder that every node shares."
            ) from error
        faulthandler.dump_traceback_later(self.timeout_s, file=descriptor)
        flusher = threading.Timer(self.timeout_s + DUMP_WAIT_S / 4, os.fsync, [descriptor])  # for NFS
        flusher.daemon = True
        flusher.start()
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            flusher.cancel()
            os.close(descriptor)

    @contextmanager
    def in_controller(self, method: str) -> Iterator[None]:
        """Nothing can take the controller's thread back from a call, so the process ends."""
        message = f"Error: Rank 0 did not finish `{method}` within {self.timeout_s:g} s. {_ADVICE}\n"
        herald = threading.Timer(self.timeout_s, os.write, [2, message.encode()])
        herald.daemon = True
        herald.start()
        faulthandler.dump_traceback_later(self.timeout_s + DUMP_WAIT_S, file=2, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            herald.cancel()

    def report(self, late: Iterable[int], size: int) -> str:
        """Ranks that stand in one place are shown together."""
        places: dict[str, list[int]] = defaultdict(list)
        for rank in range(size):
            places[self._stack(rank) if rank in late else "finished the call."].append(rank)
        return "\n".join([_ADVICE, *(f"Ranks {ranks}: {place}" for place, ranks in places.items())])

    def _stack(self, rank: int) -> str:
        file = self.folder / str(rank)
        threads = re.split(r"Thread 0x.*\n", file.read_text(errors="replace") if file.exists() else "")[1:]
        if not threads:
            return "no stack. The process is frozen, or its node is out of reach."
        # A deep stack is cut off before our own frames. The main thread comes last.
        ours = next((stack for stack in threads if " in answer\n" in stack), threads[-1])
        frames = re.split(r'  File ".*remote\.py"', ours)[0]
        return f"most recent call first\n{frames.rstrip()}"
