"""From prompts to groups of scored episodes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

import numpy as np

from mindspeed_rl_port.agents.episode import Episode, Group
from mindspeed_rl_port.agents.policy import Agent, play, single_turn
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.data.replies import reply_text
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rewards.forms import Answer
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
        sampling = self._sampled(dict(enumerate(prompts, first)), size, iteration, greedy)
        episodes = sorted(self._graded(sampling), key=lambda episode: episode.group)
        episodes = self._with_model_rewards(episodes)
        return [list(group) for _, group in groupby(episodes, lambda episode: episode.group)]

    def _sampled(
        self, prompts: dict[int, Prompt], size: int, iteration: int, greedy: bool
    ) -> Iterator[Group]:
        """Each group, as soon as its last episode ends."""
        numbers = [group for group in prompts for _ in range(size)]
        attempts = [(prompts[g], seed) for g in prompts for seed in self._seeds(iteration, g, size)]
        ended: dict[int, dict[int, Episode]] = defaultdict(dict)
        for index, turns in play(self.agent, attempts, greedy, self.rollout, self.job.check_stop):
            group = numbers[index]
            ended[group][index] = Episode(group, prompts[group], turns, self._text(prompts[group], turns[-1]))
            if len(ended[group]) == size:
                yield [episode for _, episode in sorted(ended.pop(group).items())]

    def _seeds(self, iteration: int, group: int, size: int) -> list[int]:
        seeds = np.random.SeedSequence([self.job.config.generate.sampling_config.seed, iteration, group])
        return list(map(int, seeds.generate_state(size, np.uint64)))

    def _text(self, prompt: Prompt, turn: Turn) -> str:
        ids = turn.ids[:-1] if turn.ids[-1] in self.job.stop_ids else turn.ids  # not every EOS is special
        return reply_text(self.job.tokenizer, prompt, ids.tolist())

    def _graded(self, sampling: Iterator[Group]) -> list[Episode]:
        """Verifiers work on the groups that have ended while the others are sampled."""
        job, grader = self.job, self.job.grader
        if not grader:
            with job.phase("rollout"):
                return list(chain.from_iterable(sampling))
        try:
            with job.phase("rollout"):
                submitted = [(group, grader.submit(list(map(self._answer, group)))) for group in sampling]
            with job.phase("rule_reward"):
                return [
                    replace(episode, reward=grade.reward, outcomes=grade.outcomes, cause=grade.cause)
                    for group, calls in submitted
                    for episode, grade in zip(group, grader.grades(calls, job.check_stop), strict=True)
                ]
        except BaseException:
            grader.cancel()
            raise

    def _answer(self, episode: Episode) -> Answer:
        prompt, turn, messages = episode.prompt, episode.turns[-1], list(episode.prompt.messages)
        prefill = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else ""
        repeated = reply_text(self.job.tokenizer, prompt, [])  # a think block that the prompt left open
        return Answer(
            response=episode.reply,
            label=prompt.label,
            row=dict(prompt.row),
            prompt=prompt.text,
            messages=[
                *messages,
                {"role": "assistant", "content": prefill.removesuffix(repeated) + episode.reply},
            ],
            finish_reason=turn.finish_reason,
            ids=turn.ids.tolist(),
            source=prompt.source,
            progress=(int(turn.versions[-1]), self.job.config.run.train_iters),
        )

    def _with_model_rewards(self, episodes: list[Episode]) -> list[Episode]:
        if not self.reward_model:
            return episodes
        with self.job.phase(ROLES["reward"].phase):
            rewards = model_rewards(self.reward_model, episodes).tolist()
        weight = self.job.config.rl.reward_model_weight
        return [replace(e, reward=e.reward + weight * r) for e, r in zip(episodes, rewards, strict=True)]


def model_rewards(reward: Role, episodes: Sequence[Episode]) -> np.ndarray:
    """Of each last turn and its context, as transformers scores them: at the last token that is not padding.

    The engine gives outputs where a token is predicted, so a placeholder follows that last token.
    """
    queries = []
    for episode in episodes:
        turn = episode.turns[-1]
        kept = np.flatnonzero(turn.ids != reward.architecture.pad_token_id)
        length = kept[-1] + 1 if len(kept) else 0
        response, scored = np.append(turn.ids[:length], 0), np.arange(length + 1) == length
        queries.append(Sample(episode.group, turn.context, response, scored))
    return np.concatenate(reward.infer(queries), dtype=np.float64)
