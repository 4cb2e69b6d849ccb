"""From prompts to groups of scored episodes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat

import numpy as np

from mindspeed_rl_port.agents.episode import Group
from mindspeed_rl_port.agents.play import Arena, Attempt, Player
from mindspeed_rl_port.agents.scorer import Scorer
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.rewards.grader import Calls
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.run.job import Job
from mindspeed_rl_port.run.saved_groups import SavedAttempt


@dataclass(eq=False)
class OpenGroup:
    """One that has started."""

    number: int
    prompt: Prompt
    position: int | None  # in the stream of training rows
    attempts: list[Attempt]
    episodes: Group = field(default_factory=list)  # once all have ended, which makes it whole
    calls: Calls = field(default_factory=list)  # of the verifiers, from then on

    @property
    def is_graded(self) -> bool:
        return bool(self.episodes) and all(call.done() for call in chain(*self.calls))


class Collector(AbstractContextManager["Collector"]):
    """Verifiers work on the groups that are whole while the others are sampled."""

    def __init__(self, job: Job, rollout: Rollout, reward_model: Role | None, player: Player) -> None:
        self.job, self.rollout, self.scorer = job, rollout, Scorer(job, reward_model)
        self._arena = Arena(player, rollout, job.note)
        self._groups: dict[Attempt, OpenGroup] = {}  # of the attempts that have not ended

    def __exit__(self, *exception: object) -> None:
        self._arena.__exit__(*exception)
        if self.job.grader and any(exception):
            self.job.grader.cancel()

    @property
    def is_sampling(self) -> bool:
        return bool(self._groups)

    def collect(self, prompts: Sequence[Prompt], size: int, greedy: bool = False) -> list[Group]:
        """A group of `size` for each held-out prompt, always with the same seeds."""
        numbered = enumerate(prompts)
        return self.finish([self.start(n, p, self.seeds(0, n, size), greedy=greedy) for n, p in numbered])

    def seeds(self, iteration: int, group: int, size: int) -> list[int]:
        seeds = np.random.SeedSequence([self.job.config.generate.sampling_config.seed, iteration, group])
        return list(map(int, seeds.generate_state(size, np.uint64)))

    def start(
        self,
        number: int,
        prompt: Prompt,
        seeds: Sequence[int],
        position: int | None = None,
        saved: Sequence[SavedAttempt] = (),
        greedy: bool = False,
    ) -> OpenGroup:
        begun = zip(seeds, saved or repeat({}), strict=False)
        attempts = [self._arena.start(prompt, seed, greedy, turns) for seed, turns in begun]
        group = OpenGroup(number, prompt, position, attempts)
        self._groups |= dict.fromkeys(attempts, group)
        return group

    def settle(self) -> None:
        """The agents that have just started make their first requests."""
        self._note_endings(self._arena.settle())

    def advance(self, in_background: bool = False) -> None:
        self._note_endings(self._arena.advance(in_background))

    def finish(self, groups: Sequence[OpenGroup]) -> list[Group]:
        """Waits for every group that has started, and scores these."""
        with self.job.phase("rollout"):
            while self.is_sampling:
                self.job.check_stop()
                self.advance()
        return self.scored(groups)

    def scored(self, groups: Sequence[OpenGroup]) -> list[Group]:
        """They are whole."""
        job, scorer = self.job, self.scorer
        with job.phase("rule_reward") if job.grader else nullcontext():
            graded = [scorer.with_grades(group.episodes, group.calls, job.check_stop) for group in groups]
        if scorer.reward_model:
            self.rollout.make_way()
        episodes = iter(scorer.with_model_rewards(list(chain(*graded))))
        return [list(islice(episodes, len(group))) for group in graded]

    def _note_endings(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            attempt.ending.result()  # a fault of ours ends the run at once
            group = self._groups.pop(attempt)
            if not any(other in self._groups for other in group.attempts):
                endings = (each.ending.result() for each in group.attempts)
                episodes = (self.scorer.episode(group.number, group.prompt, ending) for ending in endings)
                group.episodes = [replace(episode, position=group.position) for episode in episodes]
                group.calls = self.scorer.submit(group.episodes)
