"""A group of one rank, in this process."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from mindspeed_rl_port.cluster import group
from mindspeed_rl_port.cluster.logs import capturing, ending
from mindspeed_rl_port.cluster.watch import Watch
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.tracking.display import BestEffortStream


class LocalGroup(group.WorkerGroup):
    """Calls its worker directly: nothing is copied, and exceptions pass through."""

    size = 1

    def __init__(self, factory: group.Factory, watch: Watch | None = None) -> None:
        super().__init__()
        assert not dist.is_initialized(), "a process holds one group at a time"
        self._watch = watch
        with ExitStack() as cleanup:
            cleanup.enter_context(group.environment({**group.LOOPBACK_ENVIRONMENT, "LOCAL_RANK": "0"}))
            init_method = cleanup.enter_context(group.file_store())
            self._log = watch.share_process(cleanup) if watch else None
            cleanup.callback(_leave_process_group)
            with self._guard("start"):
                self._worker = factory(0, 1, init_method)
            cleanup.callback(self._close_worker)
            self.push(cleanup.pop_all())

    def call(self, method: str, args_per_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        (args,) = args_per_rank
        with self._guard(method):
            return [getattr(self._worker, method)(*args)]

    @contextmanager
    def _guard(self, method: str) -> Iterator[None]:
        try:
            with self._watch.in_controller(method) if self._watch else nullcontext(), capturing(self._log):
                yield
        except UserError:
            raise
        except Exception as error:
            if not isinstance(error, RunError):  # it may have come half way through moving the weights
                self.usable = False
            if self._watch and (end := ending(self._watch.log_file(0))):
                BestEffortStream(sys.stderr).write(f"Rank 0 failed in `{method}`.{end}\n")
            raise

    def _close_worker(self) -> None:
        worker, self._worker = self._worker, None
        with self._guard("close"):
            worker.close()


def _leave_process_group() -> None:
    # A factory that fails half way leaves its process group behind, which would refuse the next one.
    if dist.is_initialized():
        dist.destroy_process_group()
