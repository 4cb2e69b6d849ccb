"""From prompts to groups of scored episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from mindspeed_rl_port.agents.episode import Episode, Group, as_samples
from mindspeed_rl_port.agents.policy import Agent, play, single_turn
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.data.replies import reply_text
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.rollout.turns import Turn
from mindspeed_rl_port.run.job import Job


@dataclass(frozen=True)
class Collector:
    job: Job
    rollout: Rollout
    reward_model: Role | None
    agent: Agent = single_turn

    def collect(
        self, prompts: Sequence[Prompt], size: int, iteration: int, first: int = 0, greedy: bool = False
    ) -> list[Group]:
        """A group of `size` for each prompt, numbered from `first`. Seeds follow from these numbers alone."""
        attempts = [
            (prompt, seed)
            for group, prompt in enumerate(prompts, first)
            for seed in self._seeds(iteration, group, size)
        ]
        with self.job.phase("rollout"):
            played = play(self.agent, attempts, greedy, self.rollout, self.job.check_stop)
        episodes = [
            Episode(first + index // size, prompt, turns, self._text(prompt, turns[-1]))
            for index, ((prompt, _), turns) in enumerate(zip(attempts, played, strict=True))
        ]
        episodes = self._with_model_rewards(self._graded(episodes))
        return [list(group) for _, group in groupby(episodes, lambda episode: episode.group)]

    def _seeds(self, iteration: int, group: int, size: int) -> list[int]:
        seeds = np.random.SeedSequence([self.job.config.generate.sampling_config.seed, iteration, group])
        return list(map(int, seeds.generate_state(size, np.uint64)))

    def _text(self, prompt: Prompt, turn: Turn) -> str:
        ids = turn.ids[:-1] if turn.ids[-1] in self.job.stop_ids else turn.ids  # not every EOS is special
        return reply_text(self.job.tokenizer, prompt, ids.tolist())

    def _graded(self, episodes: list[Episode]) -> list[Episode]:
        if not self.job.grader:
            return episodes
        with self.job.phase("rule_reward"):
            labels, rows = [e.prompt.label for e in episodes], [e.prompt.row for e in episodes]
            grades = self.job.grader.grade([e.reply for e in episodes], labels, rows, self.job.check_stop)
        if failures := grades.failures:
            self.job.note(f"{len(failures)} of {len(episodes)} samples are left out: {failures[0]}")
        scores = [{name: float(s[i]) for name, s in grades.scores.items()} for i in range(len(episodes))]
        return [replace(e, reward=float(grades.reward[i]), scores=scores[i]) for i, e in enumerate(episodes)]

    def _with_model_rewards(self, episodes: list[Episode]) -> list[Episode]:
        if not self.reward_model:
            return episodes
        with self.job.phase(ROLES["reward"].phase):
            rewards = model_rewards(self.reward_model, as_samples(episodes)).tolist()
        weight = self.job.config.rl.reward_model_weight
        return [replace(e, reward=e.reward + weight * r) for e, r in zip(episodes, rewards, strict=True)]


def model_rewards(reward: Role, samples: Sequence[Sample]) -> np.ndarray:
    """As transformers scores a sequence: at its last token that is not padding.

    The engine gives outputs where a token is predicted, so a placeholder follows that last token.
    """
    queries = []
    for sample in samples:
        kept = np.flatnonzero(sample.response != reward.architecture.pad_token_id)
        length = kept[-1] + 1 if len(kept) else 0
        response, scored = np.append(sample.response[:length], 0), np.arange(length + 1) == length
        queries.append(Sample(sample.group, sample.prompt, response, scored))
    return np.concatenate(reward.infer(queries), dtype=np.float64)
