"""The groups that have started and are not yet trained. With stale samples they outlive an iteration.

Iteration i trains the weights of version i - 1. So a group that starts under version v is due by iteration
v + 1 + max_staleness. None starts unless it can be trained by then, and an update waits for any that is due.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

from mindspeed_rl_port.agents.collector import Collector, OpenGroup
from mindspeed_rl_port.agents.episode import Group
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.run.saved_groups import SavedAttempt, SavedGroup


class Filter(NamedTuple):
    keeps: Callable[[Group], bool]
    most_groups: int  # that an iteration looks at, before it makes do with a smaller batch


class InFlight:
    def __init__(self, run: Run, collector: Collector, group_filter: Filter) -> None:
        self._run, self._config, self._collector, self._filter = run, run.config, collector, group_filter
        self._position, self._put_back = run.state.position, deque(run.state.put_back)
        self._next_iteration = run.resumed_after + 1
        self._versions: dict[OpenGroup, int] = {}  # under which each group started, oldest first
        self._kept: dict[OpenGroup, Group] = {}  # those that the filter has passed, with their scores
        self._dropped: list[Group] = []  # by the filter, since the last batch
        for position, version, attempts in run.in_flight:
            self._start(position, version, attempts)

    def __len__(self) -> int:
        return len(self._versions)

    def take_round(self, iteration: int, first: int) -> list[Group]:
        """With no stale samples: global_batch_size new groups, numbered from `first`, and all waited for."""
        collector, size = self._collector, self._config.rl.n_samples_per_prompt
        groups = []
        for number in range(first, first + self._config.run.global_batch_size):
            position, seeds = self._next_position(), collector.seeds(iteration, number, size)
            groups.append(collector.start(number, self._prompt_at(position), seeds, position))
        return collector.finish(groups)

    def take_ready(self) -> list[Group]:
        """Those that the filter has dropped, and then a batch of the oldest whole groups that it keeps.

        Only the sampler's steps decide which those are, never how long a verifier takes.
        """
        job, collector = self._run.job, self._collector
        while True:
            with job.phase("rollout"):
                self._start_more()
                while (batch := self._ready_batch()) is None:
                    job.check_stop()
                    collector.advance()
            unseen = [group for group in batch if group not in self._kept]
            if not unseen:
                break
            self._sift(unseen, collector.scored(unseen))
        collector.rollout.make_way()
        taken = [*self._dropped, *(self._kept[group] for group in batch)]
        for group in batch:
            del self._versions[group]
        # Scores are not saved, so the others are scored again, as they would be after a resume.
        self._kept, self._dropped = {}, []
        self._next_iteration += 1
        return taken

    def work_ahead(self) -> bool:
        """One step while the actor trains, on devices of its own. Returns whether there was any to sample."""
        collector, scorer = self._collector, self._collector.scorer
        if self._config.rl.filter_groups_enable and not scorer.reward_model:
            unseen = [group for group in self._versions if group not in self._kept and group.is_graded]
            self._sift(unseen, [scorer.with_grades(g.episodes, g.calls, lambda: None) for g in unseen])
        self._start_more()
        if is_sampling := collector.is_sampling:
            collector.advance(in_background=True)
        return is_sampling

    def note_state(self) -> None:
        """What the next checkpoint holds. Later work leaves it as it is."""
        run = self._run
        run.state.position, run.state.put_back = self._position, list(self._put_back)
        run.in_flight = [
            SavedGroup(group.number, version, [attempt.requests.so_far() for attempt in group.attempts])
            for group, version in self._versions.items()
        ]

    def _ready_batch(self) -> list[OpenGroup] | None:
        size, staleness = self._config.groups_per_update, self._config.rl.max_staleness
        batch = [group for group in self._versions if group.episodes][:size]
        if len(batch) < size and len(batch) < self._left_to_look_at():
            return None
        chosen = set(batch)
        others = (version for group, version in self._versions.items() if group not in chosen)
        # Each of the others must find a place in a later batch, before it is too stale.
        lags = (self._next_iteration + place // size - version for place, version in enumerate(others))
        return batch if all(lag <= staleness for lag in lags) else None

    def _left_to_look_at(self) -> int:
        """None, if the latest round's worth has failed. More would fail too, and use up the data."""
        latest = self._dropped[-(size := self._config.run.global_batch_size) :]
        if len(latest) == size and all(math.isnan(episode.reward) for episode in chain(*latest)):
            return 0
        return self._filter.most_groups - len(self._dropped)

    def _sift(self, groups: Sequence[OpenGroup], scored: Sequence[Group]) -> None:
        for group, episodes in zip(groups, scored, strict=True):
            if self._filter.keeps(episodes):
                self._kept[group] = episodes
            else:
                self._dropped.append(episodes)
                del self._versions[group]

    def _start_more(self) -> None:
        config, version = self._config, self._collector.rollout.version
        last_iteration = min(version + 1 + config.rl.max_staleness, config.run.train_iters)
        trainable = (last_iteration + 1 - self._next_iteration) * config.groups_per_update
        while len(self) < min(trainable, config.most_groups_in_flight) and self._left_to_look_at() > 0:
            self._start(self._next_position(), version)
        self._collector.settle()

    def _start(self, position: int, version: int, saved: Sequence[SavedAttempt] = ()) -> None:
        """Its seeds are those that its row would have with no stale samples and no filter."""
        collector, config = self._collector, self._config
        batch, number = divmod(position, config.run.global_batch_size)
        seeds = collector.seeds(batch + 1, number, config.rl.n_samples_per_prompt)
        self._versions[collector.start(position, self._prompt_at(position), seeds, position, saved)] = version

    def _next_position(self) -> int:
        if self._put_back:
            return self._put_back.popleft()
        self._position += 1
        return self._position - 1

    def _prompt_at(self, position: int) -> Prompt:
        return self._run.job.examples.at(position, 1, self._config)[0]
