"""A checkpoint on its way to the disk, which a thread publishes once every rank has written its part."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from mindspeed_rl_port.engine.role import Role, worker_groups
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.storage.checkpoints import TENSOR_FILES, Checkpoint
from mindspeed_rl_port.weights.block_writing import is_written, write_index

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.005, 1.0  # between two looks at the ranks' receipts
LONGEST_STALL_S = 120  # of a write whose ranks can no longer be asked whether they live


class Publication:
    """The thread looks only at files, so a long call to the workers, or one that fails, does not delay it."""

    def __init__(
        self, draft: Path, roles: Mapping[str, Role], publish: Callable[[], Checkpoint], timeout_s: float
    ) -> None:
        self._draft, self._roles, self._timeout_s = draft, roles, timeout_s
        self._giving_up, self._thread = threading.Event(), ThreadPoolExecutor(1, "publishing")
        self.ended_at = math.inf
        self._has_failed_ranks = False  # the thread cannot ask: a group is also unusable during any call
        self._published: Future[Checkpoint] = self._thread.submit(self._when_written, publish)

    @property
    def has_ended(self) -> bool:
        return self._published.done()

    def wait(self) -> Checkpoint:
        if not self.has_ended or self._published.exception():
            # Only the ranks can say why a write failed, and only a call to them shows that one has died.
            for group in worker_groups(self._roles):
                if group.usable:
                    group.call_all("finish_saving")
                else:
                    self._has_failed_ranks = True
        return self._published.result()

    def close(self) -> Checkpoint | None:
        """Waits for the ranks no longer. If they have all finished, the checkpoint is still published."""
        self._giving_up.set()
        self._thread.shutdown()
        return None if self._published.exception() else self._published.result()

    def _when_written(self, publish: Callable[[], Checkpoint]) -> Checkpoint:
        start, ranks = time.monotonic(), {self._draft / n: role.group.size for n, role in self._roles.items()}
        written, grew_at = 0, start
        while True:
            waited = time.monotonic() - start
            is_last_look = self._giving_up.is_set() or waited > self._timeout_s
            if all(is_written(folder, size) for folder, size in ranks.items()):
                break
            if self._has_failed_ranks:
                if (
                    size := sum(file.stat().st_size for file in self._draft.glob(f"*/*{TENSOR_FILES}"))
                ) > written:
                    written, grew_at = size, time.monotonic()
                elif time.monotonic() - grew_at > LONGEST_STALL_S:
                    raise RunError("a rank has failed, and its file has stopped growing.")
            if is_last_look:
                raise RunError(
                    f"the ranks did not write it within {waited:.0f} s. If the disk is only slow, raise "
                    "megatron_training.hang_timeout_minutes."
                )
            self._giving_up.wait(min(SHORTEST_PAUSE_S + waited / 20, LONGEST_PAUSE_S))
        for folder, size in ranks.items():
            write_index(folder, size)
        checkpoint, self.ended_at = publish(), time.monotonic()
        return checkpoint
