"""What every group of workers offers, wherever its ranks run."""

import os
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from mindspeed_rl_port.cluster.aftermath import if_killed

# Called as factory(rank, world_size, init_method) in each rank's process. It must be picklable and must
# call torch.distributed.init_process_group itself. The worker that it returns has a close() method.
Factory = Callable[[int, int, str], Any]

# Left alone, gloo looks up the host name and listens on the outward address.
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class WorkerGroup(ABC):
    """One worker per rank, called in lockstep."""

    size: int
    usable = True  # false once a call has left the ranks out of step

    @abstractmethod
    def call(self, method: str, args_per_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Run a method on all ranks at once, each with its own arguments. Results come in rank order."""

    def call_all(self, method: str, *args: Any) -> list[Any]:
        """Run a method on all ranks at once, with the same arguments."""
        return self.call(method, [args] * self.size)

    @abstractmethod
    def close(self) -> None:
        """Close the workers and end their ranks. Closing again does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


@contextmanager
def file_store() -> Iterator[str]:
    """An init_method for ranks on this machine. Unlike torch's TCP store, it opens no port."""
    with (
        tempfile.TemporaryDirectory(prefix="msrl-store-", ignore_cleanup_errors=True) as folder,
        if_killed(["rm", "-rf", folder]),
    ):
        yield f"file://{folder}/store"


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and put back what was there."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def import_path() -> str:
    """A PYTHONPATH under which another process finds what this one does, an uninstalled checkout too."""
    return os.pathsep.join(os.path.abspath(entry) for entry in sys.path)


def module_command(module: str, *arguments: str) -> list[str]:
    return ["env", f"PYTHONPATH={import_path()}", sys.executable, "-P", "-m", module, *arguments]
