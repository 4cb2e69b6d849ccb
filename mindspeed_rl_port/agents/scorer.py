"""From an agent's ending to a scored episode: its own reward, the verifiers' and the reward model's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mindspeed_rl_port.agents.chat_log import ChatLog, without_prefills
from mindspeed_rl_port.agents.episode import Episode, Group
from mindspeed_rl_port.agents.play import Ending
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.data.messages import Message
from mindspeed_rl_port.data.replies import reply_text
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rewards.forms import Answer
from mindspeed_rl_port.rewards.grader import Calls, Grade
from mindspeed_rl_port.rewards.outcomes import Outcome
from mindspeed_rl_port.rollout.stops import TokenText
from mindspeed_rl_port.run.job import Job


@dataclass(frozen=True)
class Scorer:
    job: Job
    reward_model: Role | None

    def episode(self, group: int, prompt: Prompt, ending: Ending) -> Episode:
        """With the agent's own reward, or its failure."""
        policy, rl, tokenizer = ending.policy, self.job.config.rl, self.job.tokenizer
        exchanges = policy.exchanges
        turns = tuple(exchange.turn for exchange in exchanges)
        if not rl.has_agent:
            ids = turns[0].ids.tolist()
            ids = ids[:-1] if ids[-1] in self.job.stop_ids else ids  # not every EOS is special
            return Episode(group, prompt, turns, reply_text(tokenizer, prompt, ids))
        chat_log = ChatLog(without_prefills(exchanges), policy.counts, self._token_text)
        reply = exchanges[-1].text if turns else ""
        episode = Episode(group, prompt, turns, reply, chat_log=chat_log, ran_out=policy.ran_out)
        if cause := ending.cause or self._why_unscored(ending, prompt):
            score = rl.verifier_failure_score if ending.is_trainable else None
            return replace(episode, reward=math.nan if score is None else score, cause=cause)
        if ending.reward is None:
            return episode
        return replace(episode, reward=ending.reward, outcomes={rl.scorer: Outcome(ending.reward)})

    @cached_property
    def _token_text(self) -> TokenText:
        return TokenText(self.job.tokenizer)

    def _why_unscored(self, ending: Ending, prompt: Prompt) -> str | None:
        config, rl = self.job.config, self.job.config.rl
        if ending.reward is not None:
            return None
        if config.needs_rewards and not config.has_scorer:
            return "it ended with no reward, and rl_config.rule_reward is false"
        if rl.compares_with_label and not prompt.label:
            return "the agent returned no reward, and the row has no label for the verifier"
        return None

    def submit(self, group: Group) -> Calls:
        """The verifiers start on it in the background."""
        grader = self.job.grader
        return grader.submit([self._answer(e) for e in group if self._needs_verifiers(e)]) if grader else []

    def with_grades(self, group: Group, calls: Calls, check_stop: Callable[[], None]) -> Group:
        """Waits for the verifiers."""
        if not self.job.grader:
            return group
        grades = iter(self.job.grader.grades(calls, check_stop))
        return [_with_grade(e, next(grades)) if self._needs_verifiers(e) else e for e in group]

    def _needs_verifiers(self, episode: Episode) -> bool:
        """An agent's reward takes their place. An environment's is added to theirs, as in TRL."""
        return not episode.cause and not (self.job.config.rl.agent and episode.outcomes)

    def _answer(self, episode: Episode) -> Answer:
        prompt, chat_log = episode.prompt, episode.chat_log
        return Answer(
            response=episode.reply,
            label=prompt.label,
            row=dict(prompt.row),
            prompt=prompt.text,
            messages=chat_log.messages if chat_log else self._single_turn_messages(episode),
            finish_reason=episode.finish_reason,
            ids=np.concatenate([turn.ids for turn in episode.turns]).tolist(),
            source=prompt.source,
            progress=(int(episode.last_turn.versions[-1]), self.job.config.run.train_iters),
            num_asked=chat_log.num_asked if chat_log else None,
            tool_rounds=chat_log.counts["tool_rounds"] if chat_log else 0,
        )

    def _single_turn_messages(self, episode: Episode) -> list[Message]:
        messages = list(episode.prompt.messages)
        prefill = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else ""
        repeated = reply_text(self.job.tokenizer, episode.prompt, [])  # a think block that it left open
        return [*messages, {"role": "assistant", "content": prefill.removesuffix(repeated) + episode.reply}]

    def with_model_rewards(self, episodes: list[Episode]) -> list[Episode]:
        if not self.reward_model or not any(episode.turns for episode in episodes):
            return episodes
        with self.job.phase(ROLES["reward"].phase):
            rewards = iter(model_rewards(self.reward_model, [e for e in episodes if e.turns]).tolist())
        weight = self.job.config.rl.reward_model_weight
        return [replace(e, reward=e.reward + weight * next(rewards)) if e.turns else e for e in episodes]


def _with_grade(episode: Episode, grade: Grade) -> Episode:
    outcomes = {**grade.outcomes, **episode.outcomes}
    if episode.outcomes and all(outcome.score is None for outcome in grade.outcomes.values()):
        return replace(episode, outcomes=outcomes)  # no verifier applies, but the environment has scored it
    return replace(episode, reward=episode.reward + grade.reward, outcomes=outcomes, cause=grade.cause)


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
