"""What every group of workers offers, wherever its ranks run."""

import os
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from mindspeed_rl_port.child import guarded_folder

# Called as factory(rank, world_size, init_method) in each rank's process. It must be picklable and must
# call torch.distributed.init_process_group itself. The worker that it returns has a close() method.
Factory = Callable[[int, int, str], Any]

# Left alone, gloo looks up the host name and listens on the outward address.
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class WorkerGroup(ExitStack):
    """One worker per rank, called in lockstep. `close` closes the workers and ends their ranks."""

    size: int
    usable = True  # false once a call has left the ranks out of step

    @abstractmethod
    def call(self, method: str, args_per_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Run a method on all ranks at once, each with its own arguments. Results come in rank order."""

    def call_all(self, method: str, *args: Any) -> list[Any]:
        """Run a method on all ranks at once, with the same arguments."""
        return self.call(method, [args] * self.size)


@contextmanager
def file_store() -> Iterator[str]:
    """An init_method for ranks on this machine. Unlike torch's TCP store, it opens no port."""
    with guarded_folder("msrl-store-") as folder:
        yield f"file://{folder}/store"


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and put back what was there."""
    with ExitStack() as undo:
        for name in variables:
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            else:
                undo.callback(os.environ.pop, name, None)
        os.environ.update(variables)
        yield
