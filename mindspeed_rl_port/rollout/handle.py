"""The controller's handle on sampling."""

from collections.abc import Sequence
from itertools import count, groupby
from typing import NamedTuple

import numpy as np

from mindspeed_rl_port.cluster.group import WorkerGroup
from mindspeed_rl_port.rollout import requests
from mindspeed_rl_port.rollout.turns import Request, Turn


class WeightStream(NamedTuple):
    """A role's weights as they are now, which its ranks stream to the sampler."""

    group: WorkerGroup
    role: str


class Rollout:
    def __init__(self, workers: WorkerGroup, stop_ids: Sequence[int]) -> None:
        self._workers, self._stop_ids = workers, stop_ids
        self._waiting: dict[int, Request] = {}
        self._tickets, self._version = count(), 0

    @property
    def unfinished(self) -> int:
        return len(self._waiting)

    def load(self, weights: WeightStream, version: int) -> None:
        self._workers.call_all("sync_sampler")
        self._version = version

    def submit(self, request: Request) -> int:
        ticket = next(self._tickets)
        self._waiting[ticket] = request
        return ticket

    def step(self) -> dict[int, Turn]:
        waiting, self._waiting = self._waiting, {}
        alike = (list(group) for _, group in groupby(waiting.values(), lambda r: (id(r.context), r.greedy)))
        groups = [requests.Request(g[0].context, tuple(r.seed for r in g), g[0].greedy) for g in alike]
        size = self._workers.size
        shares = [groups[len(groups) * i // size : len(groups) * (i + 1) // size] for i in range(size)]
        results = self._workers.call("generate", [(share, self._stop_ids) for share in shares])
        completions = (completion for result in results for completion in result)
        return {
            ticket: Turn(
                request.context,
                done.ids,
                done.log_probs,
                np.full(len(done.ids), self._version),
                "stop" if done.ids[-1] in self._stop_ids else "length",
            )
            for (ticket, request), done in zip(waiting.items(), completions, strict=True)
        }

    def pause(self) -> None:
        """Nothing is half written between steps."""

    def cancel(self) -> None:
        self._waiting.clear()
