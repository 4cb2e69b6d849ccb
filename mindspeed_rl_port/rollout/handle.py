"""The controller's handle on sampling. It keeps every unfinished response, so a rank may forget its own."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from mindspeed_rl_port.cluster.group import WorkerGroup
from mindspeed_rl_port.rollout.backend import Assignment, Progress
from mindspeed_rl_port.rollout.turns import Request, Turn


class WeightStream(NamedTuple):
    """A role's weights as they are now, which its ranks stream to the sampler."""

    group: WorkerGroup
    role: str


class _Draft(Progress):
    """A response, as far as the ranks have handed it back."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request, self.context_key = request, hash(request.context_key)
        self.versions = array("i")

    def as_turn(self, stop_ids: Sequence[int]) -> Turn:
        ids, log_probs, versions = map(np.array, (self.ids, self.log_probs, self.versions))
        is_stopped = self.stopped or ids[-1] in stop_ids  # under ignore_eos too
        return Turn(self.request.context, ids, log_probs, versions, "stop" if is_stopped else "length")


class Rollout:
    """The workers serve one handle's requests at a time."""

    def __init__(self, workers: WorkerGroup, stop_ids: Sequence[int]) -> None:
        self._workers, self._stop_ids = workers, stop_ids
        self._drafts: dict[int, _Draft] = {}  # by ticket, oldest first
        self._ranks: dict[int, int] = {}  # of the tickets that a rank is working on
        self._episodes: dict[int, int | None] = {}  # not yet dropped, and the rank that has each one's cache
        self._tickets, self._version, self._is_open = count(), 0, False

    @property
    def unfinished(self) -> int:
        return len(self._drafts)

    def load(self, weights: WeightStream, version: int) -> None:
        """Unfinished responses go on under the new weights, computed again from their ids."""
        assert weights == (self._workers, "actor"), "the sampler lives in the actor's processes"
        if self._ranks:
            self.pause()
        self._workers.call_all("sync_sampler")
        self._version = version

    def submit(self, request: Request) -> int:
        """Returns a ticket. The request starts in a later step."""
        assert all(request.stop), "an empty string would end every response at once"
        assert len(request.context) and (request.max_tokens is None or request.max_tokens > 0)
        ticket = next(self._tickets)
        self._drafts[ticket] = _Draft(request)
        if request.episode is not None:
            self._episodes.setdefault(request.episode, None)
        return ticket

    def withdraw(self, ticket: int) -> None:
        """No step will return this request. It may have finished already."""
        self._drafts.pop(ticket, None)
        self._ranks.pop(ticket, None)

    def drop(self, episode: int) -> None:
        """The episode has ended: its unfinished requests are withdrawn, and its cache is free."""
        for ticket in [ticket for ticket, draft in self._drafts.items() if draft.request.episode == episode]:
            self.withdraw(ticket)
        self._episodes.pop(episode, None)

    def step(self) -> dict[int, Turn]:
        """A bounded amount of work on every rank. Returns what has finished, by ticket."""
        finished = {}
        if self._drafts:
            self._is_open = True
            shares = self._assign() if len(self._ranks) < len(self._drafts) else {}
            arguments = [(shares.get(rank, ()), self._stop_ids) for rank in range(self._workers.size)]
            finished = self._take(self._workers.call("generate", arguments))
        if not self._drafts and not self._episodes:
            self.cancel()
        return finished

    def pause(self) -> None:
        """Gives up the device. Partial responses are kept, and go on at the next step."""
        self._take(self._workers.call_all("pause_sampler"))

    def cancel(self) -> None:
        """Drops every unfinished request and every episode, which ends the round."""
        if (self._is_open or self._drafts) and self._workers.usable:
            self._workers.call_all("end_round")
        self._drafts, self._ranks, self._episodes, self._is_open = {}, {}, {}, False

    def _assign(self) -> dict[int, list[Assignment]]:
        """A new context goes to the least busy rank. It is spread only while there are fewer than ranks."""
        ranks = range(self._workers.size)
        homes = {self._drafts[ticket].context_key: rank for ticket, rank in self._ranks.items()}
        waiting = defaultdict(list)
        for ticket, draft in self._drafts.items():
            if ticket not in self._ranks:
                waiting[draft.context_key].append(ticket)
        most = len(self._drafts) / (len(ranks) if len(homes.keys() | waiting.keys()) < len(ranks) else 1)
        loads, shares = Counter(self._ranks.values()), defaultdict(list)
        for key, tickets in waiting.items():
            for ticket in tickets:
                if key not in homes or loads[homes[key]] >= most:
                    homes[key] = min(ranks, key=loads.__getitem__)
                rank = self._ranks[ticket] = homes[key]
                loads[rank] += 1
                draft = self._drafts[ticket]
                shares[rank].append(Assignment(ticket, draft.request, np.array(draft.ids)))
        return shares

    def _take(self, replies: Iterable[Mapping[int, Progress]]) -> dict[int, Turn]:
        """What comes back unfinished was cut short by the sampler's sleep, and waits for a rank again."""
        finished = {}
        for ticket, progress in sorted(item for reply in replies for item in reply.items()):
            if self._ranks.pop(ticket, None) is None:  # withdrawn
                continue
            draft = self._drafts[ticket]
            draft.extend(progress.ids, progress.log_probs, progress.finished)
            draft.stopped = progress.stopped
            draft.versions.extend([self._version] * len(progress.ids))
            if draft.finished:
                finished[ticket] = self._drafts.pop(ticket).as_turn(self._stop_ids)
        return finished


def complete(rollout: Rollout, requests: Iterable[Request]) -> list[Turn]:
    """Waits for these requests, on a handle that has no others. Turns come in their order."""
    tickets, turns = list(map(rollout.submit, requests)), {}
    while rollout.unfinished:
        turns.update(rollout.step())
    return [turns[ticket] for ticket in tickets]
