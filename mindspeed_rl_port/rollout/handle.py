"""The controller's handle on sampling. It keeps every unfinished response, so a rank may forget its own."""

import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from mindspeed_rl_port.cluster.group import WorkerGroup
from mindspeed_rl_port.packing.routes import Routes
from mindspeed_rl_port.rollout.backend import Assignment, Progress
from mindspeed_rl_port.rollout.turns import Request, Turn


class WeightStream(NamedTuple):
    """A role's weights as they are now, which its ranks stream to the sampler."""

    group: WorkerGroup
    role: str


class _Draft(Progress):
    """A response, as far as the ranks have handed it back."""

    def __init__(self, request: Request, begun: Turn | None) -> None:
        super().__init__()
        self.request, self.context_key = request, hash(request.context_key)
        self.versions = array("i")
        if begun:
            self.extend(begun.ids.tolist(), begun.log_probs.tolist(), begun.finish_reason != "paused")
            self.versions.extend(begun.versions.tolist())
            self.stopped = begun.finish_reason == "stop"

    @property
    def is_complete(self) -> bool:
        return self.finished and (self.routes is not None or not self.request.with_routes)

    def as_assignment(self, ticket: int) -> Assignment:
        """A response can finish without its routes, as vLLM's does at a stop string.

        Its last step then runs once more, for the routes alone.
        """
        if self.finished:
            return Assignment(
                ticket, replace(self.request, max_tokens=len(self.ids)), np.array(self.ids[:-1])
            )
        return Assignment(ticket, self.request, np.array(self.ids))

    def take(self, progress: Progress, version: int) -> None:
        self.routes = progress.routes
        if not self.finished:
            self.extend(progress.ids, progress.log_probs, progress.finished)
            self.stopped = progress.stopped
            self.versions.extend([version] * len(progress.ids))

    def as_turn(self, stop_ids: Sequence[int]) -> Turn:
        ids, log_probs, versions = map(np.array, (self.ids, self.log_probs, self.versions))
        if not self.finished:
            return Turn(self.request.context, ids, log_probs, versions, "paused")
        is_stopped = self.stopped or ids[-1] in stop_ids  # under ignore_eos too
        routes = None if self.routes is None else Routes(self.routes)
        return Turn(
            self.request.context, ids, log_probs, versions, "stop" if is_stopped else "length", routes
        )


class _Home(NamedTuple):
    """Where an episode's cache is."""

    rank: int
    context_key: int  # of its first turn


class Rollout:
    """The workers serve one handle's requests at a time.

    A round of sampling lasts while a request is unfinished or an episode is not dropped.
    """

    is_separate = False  # whether it has devices of its own, and so can work while the actor trains

    def __init__(self, workers: WorkerGroup, stop_ids: Sequence[int], ranks_per_sampler: int = 1) -> None:
        self._workers, self._stop_ids, self._ranks_per_sampler = workers, stop_ids, ranks_per_sampler
        self._drafts: dict[int, _Draft] = {}  # by ticket, oldest first
        self._ranks: dict[int, int] = {}  # of the tickets that a rank is working on
        self._episodes: dict[int, _Home | None] = {}  # those not yet dropped
        self._asked: dict[int, list[int]] = defaultdict(list)  # the tickets of each of those
        self._withdrawn: set[int] = set()  # tickets and episodes that the ranks hear of at the next step
        self._dropped: set[int] = set()
        self._tickets, self.version, self._is_open = count(), 0, False
        self._is_awake = False  # from a load or a step, until a pause or the end of the round
        self._counted_from: float | None = None  # the metrics begin after the first load
        self._busy_s = 0.0  # of the average sampler
        self._recomputed_tokens = 0

    @property
    def unfinished(self) -> int:
        return len(self._drafts)

    def load(self, weights: WeightStream, version: int) -> None:
        """Unfinished responses go on under the new weights, computed again from their ids."""
        assert weights == (self._workers, "actor"), "the handle belongs to one actor"
        if self._ranks:
            self.pause()
        self._sync()
        self.version, self._is_awake = version, True
        self._counted_from = self._counted_from or time.monotonic()

    def submit(self, request: Request, begun: Turn | None = None) -> int:
        """Returns a ticket. The request starts in a later step, from the end of what was `begun`."""
        assert all(request.stop), "an empty string would end every response at once"
        assert len(request.context) and (request.max_tokens is None or request.max_tokens > 0)
        ticket = next(self._tickets)
        self._drafts[ticket] = _Draft(request, begun)
        if request.episode is not None:
            self._episodes.setdefault(request.episode, None)
            self._asked[request.episode].append(ticket)
        return ticket

    def so_far(self, ticket: int) -> Turn:
        """An unfinished response, as far as the ranks have handed it back."""
        return self._drafts[ticket].as_turn(self._stop_ids)

    def withdraw(self, ticket: int) -> None:
        """No step will return this request. It may have finished already."""
        self._drafts.pop(ticket, None)
        if self._ranks.pop(ticket, None) is not None:
            self._withdrawn.add(ticket)

    def drop(self, episode: int) -> None:
        """The episode has ended: its unfinished requests are withdrawn, and its cache is free."""
        for ticket in self._asked.pop(episode, ()):
            self.withdraw(ticket)
        if self._episodes.pop(episode, None):
            self._dropped.add(episode)

    def step(self, in_background: bool = False) -> dict[int, Turn]:
        """A bounded amount of work on every rank. Returns what has finished, by ticket."""
        if self._drafts:
            self._is_open = self._is_awake = True
            self._work(in_background)
        tickets = [ticket for ticket, draft in self._drafts.items() if draft.is_complete]
        finished = {ticket: self._drafts.pop(ticket).as_turn(self._stop_ids) for ticket in tickets}
        if not self._drafts and not self._episodes:
            self.cancel()
        return finished

    def pause(self) -> None:
        """Gives up the device. Partial responses are kept, and go on at the next step."""
        self._take(self._workers.call_all("pause_sampler"))
        self._is_awake = False

    def make_way(self) -> None:
        """Another role is about to use the actor's devices. There may have been no step since the load."""
        if self._is_awake:
            self.pause()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Unfinished requests wait, untouched, while the block has a round of its own."""
        if self._ranks:
            self.pause()
        drafts, episodes, asked = self._drafts, dict.fromkeys(self._episodes), self._asked
        self._drafts = {}
        self.cancel()
        yield
        self.cancel()
        self._drafts, self._episodes, self._asked = drafts, episodes, asked

    def pop_metrics(self) -> dict[str, float]:
        """Since the last call."""
        now = time.monotonic()
        busy_share = self._busy_s / (now - (self._counted_from or 0))
        metrics = {
            "idle/sampler": max(0, 1 - busy_share),
            "rollout/recomputed_tokens": self._recomputed_tokens,
        }
        self._counted_from, self._busy_s, self._recomputed_tokens = now, 0.0, 0
        return metrics

    def cancel(self) -> None:
        """Drops every unfinished request and every episode, which ends the round."""
        if self._is_open or self._drafts:
            self._end_round()
            self._is_awake = False
        self._drafts, self._ranks, self._episodes, self._is_open = {}, {}, {}, False
        self._withdrawn, self._dropped, self._asked = set(), set(), defaultdict(list)

    def close(self) -> None:
        """This sampler ends with the actor's ranks."""

    def _sync(self) -> None:
        self._workers.call_all("sync_sampler")

    def _work(self, in_background: bool) -> None:
        assert not in_background, "the sampler needs the actor's devices"
        if self._withdrawn or self._dropped:
            self._workers.call_all("withdraw", self._withdrawn, self._dropped)
            self._withdrawn, self._dropped = set(), set()
        ranks, size = range(self._workers.size), self._ranks_per_sampler
        shares, start = self._assign(ranks), time.monotonic()
        busy_share = len({rank // size for rank in self._ranks.values()}) * size / len(ranks)
        self._take(self._workers.call("generate", [(shares.get(rank, ()), self._stop_ids) for rank in ranks]))
        self._busy_s += busy_share * (time.monotonic() - start)

    def _end_round(self) -> None:
        if self._workers.usable:
            self._workers.call_all("end_round")

    def _assign(self, ranks: Sequence[int]) -> dict[int, list[Assignment]]:
        """A turn goes to its episode's rank, and a new context to the least busy rank.

        Equal contexts are spread only while there are fewer contexts than ranks.
        """
        if len(self._ranks) == len(self._drafts):
            return {}
        episodes = self._episodes
        placed = [home for home in episodes.values() if home]  # each counts once, even while a tool works
        waiting, new = defaultdict(list), []
        for ticket, draft in self._drafts.items():
            episode = draft.request.episode
            if draft.is_complete:
                continue
            if ticket not in self._ranks:
                waiting[draft.context_key].append(ticket)
                if episode is None or not episodes[episode]:
                    new.append(draft.context_key)
            elif episode is None:
                placed.append(_Home(self._ranks[ticket], draft.context_key))
        homes, loads = {key: rank for rank, key in placed}, Counter(rank for rank, _ in placed)
        most = (len(placed) + len(new)) / (len(ranks) if len({*homes, *new}) < len(ranks) else 1)
        shares = defaultdict(list)
        for key, tickets in waiting.items():
            resumed: dict[int, int] = {}  # each rank reads the context again once
            for ticket in tickets:
                draft = self._drafts[ticket]
                episode = draft.request.episode
                home = None if episode is None else episodes[episode]
                if not home:
                    if key not in homes or loads[homes[key]] >= most:
                        homes[key] = min(ranks, key=loads.__getitem__)
                    home = _Home(homes[key], key)
                    loads[home.rank] += 1
                    if episode is not None:
                        episodes[episode] = home
                self._ranks[ticket] = home.rank
                shares[home.rank].append(draft.as_assignment(ticket))
                if draft.ids:
                    resumed[home.rank] = len(draft.request.context)
                    self._recomputed_tokens += len(draft.ids)
            self._recomputed_tokens += sum(resumed.values())
        return shares

    def _take(self, replies: Iterable[Mapping[int, Progress]], going_on: bool = False) -> None:
        """What comes back unfinished waits for a rank again, unless its rank is `going_on` with it."""
        for ticket, progress in (item for reply in replies for item in reply.items()):
            if ticket not in self._ranks:  # withdrawn
                continue
            self._drafts[ticket].take(progress, self.version)
            if progress.finished or not going_on:
                del self._ranks[ticket]


def complete(rollout: Rollout, requests: Iterable[Request]) -> list[Turn]:
    """Waits for these requests, on a handle that has no others. Turns come in their order."""
    tickets, turns = list(map(rollout.submit, requests)), {}
    while rollout.unfinished:
        turns.update(rollout.step())
    return [turns[ticket] for ticket in tickets]
