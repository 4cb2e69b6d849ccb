"""What the back end of a separate sampler does, and what sends weights to it."""

import math
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from torch import Tensor

from mindspeed_rl_port.rollout.backend import Assignment, Progress
from mindspeed_rl_port.rollout.separate.link import Link


class Outbox:
    """New tokens wait here for the controller. Any thread may call any method."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: set[int] = set()
        self._news: dict[int, Progress] = {}
        self._error: BaseException | None = None
        self._busy_s, self._counted_at = 0.0, math.nan

    def put(self, ticket: int, new: Progress) -> None:
        """Takes the tokens since this request's last `put`. A request that is over is ignored."""
        with self._changed:
            if ticket in self._running:
                news = self._news.setdefault(ticket, Progress())
                news.extend(new.ids, new.log_probs, new.finished)
                news.stopped, news.routes = new.stopped, new.routes
                if new.finished:
                    self.forget([ticket])
                    self._changed.notify()

    def fail(self, error: BaseException) -> None:
        """The back end cannot go on."""
        with self._changed:
            self._error = error
            self._changed.notify()

    def expect(self, tickets: Iterable[int]) -> None:
        with self._changed:
            self._count_time()
            self._running.update(tickets)

    def forget(self, tickets: Iterable[int] | None = None) -> None:
        """No more tokens are expected for these requests, or for any."""
        with self._changed:
            self._count_time()
            self._running.difference_update(set(self._running) if tickets is None else tickets)

    def take(self, wait_s: float) -> tuple[dict[int, Progress], float]:
        """The tokens, and the seconds with a request to work on, since the last call.

        It first waits up to `wait_s` for a response to finish.
        """
        with self._changed:
            if self._running and not self._error and not any(new.finished for new in self._news.values()):
                self._changed.wait(wait_s)
            if self._error:
                raise self._error
            self._count_time()
            taken, self._news, self._busy_s = (self._news, self._busy_s), {}, 0.0
            return taken

    def _count_time(self) -> None:
        now = time.monotonic()
        if self._running:
            self._busy_s += now - self._counted_at
        self._counted_at = now


class SeparateBackend(Protocol):
    """It decodes by itself, and puts each token in its Outbox. One thread calls these methods."""

    def connect(self, link: Link) -> None:
        """Once, while the trainer builds the WeightSender at the link's other end."""

    def load(self) -> None:
        """Takes each of `link.buckets()`, while no request runs. Nothing that old weights computed stays."""

    def submit(self, assignments: Sequence[Assignment], stop_ids: Sequence[int]) -> None:
        """Returns at once. Equal contexts come side by side."""

    def withdraw(self, tickets: Collection[int], episodes: Collection[int]) -> None:
        """Forgets these requests, and what is cached for these episodes. Some may be unknown."""

    def abort(self) -> None:
        """Forgets every request. Once it has returned, nothing more is put for them."""

    def close(self) -> None: ...


class WeightSender(Protocol):
    """Lives in one of the trainer's ranks, and serves one sampler. Building it connects the two.

    If the sampler is dead or hangs, building and `send` raise within `link.timeout_s`, and the rank lives on.
    """

    def send(self, bucket: Sequence[tuple[str, Tensor]]) -> None:
        """Calls `link.announce` with what it is about to send, and sends it. The caller ends the stream."""

    def close(self) -> None:
        """Never waits for the sampler."""
