"""A group of one rank, in this process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch.distributed as dist

from mindspeed_rl_port.cluster.group import (
    LOOPBACK_ENVIRONMENT,
    Factory,
    WorkerGroup,
    environment,
    file_store,
)
from mindspeed_rl_port.cluster.watch import Watched


class LocalGroup(WorkerGroup):
    """Calls its worker directly: nothing is copied, and exceptions pass through."""

    size = 1

    def __init__(self, factory: Factory) -> None:
        assert not dist.is_initialized(), "a process holds one group at a time"
        self._factory = factory
        with ExitStack() as cleanup:
            cleanup.enter_context(environment({**LOOPBACK_ENVIRONMENT, "LOCAL_RANK": "0"}))
            init_method = cleanup.enter_context(file_store())
            cleanup.callback(_leave_process_group)
            with self._guard("start"):
                self._worker = factory(0, 1, init_method)
            cleanup.callback(self._close_worker)
            self._cleanup = cleanup.pop_all()

    def call(self, method: str, args_per_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        (args,) = args_per_rank
        with self._guard(method):
            return [getattr(self._worker, method)(*args)]

    def close(self) -> None:
        self._cleanup.close()

    def _guard(self, method: str) -> AbstractContextManager[None]:
        return self._factory.in_controller(method) if isinstance(self._factory, Watched) else nullcontext()

    def _close_worker(self) -> None:
        worker, self._worker = self._worker, None
        worker.close()


def _leave_process_group() -> None:
    # A factory that fails half way leaves its process group behind, which would refuse the next one.
    if dist.is_initialized():
        dist.destroy_process_group()
