"""One attempt at one row, and the attempts that share a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mindspeed_rl_port.agents.chat_log import ChatLog
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.packing.routes import with_routes
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rewards.outcomes import Outcome
from mindspeed_rl_port.rollout.turns import Turn


@dataclass(frozen=True)
class Episode:
    group: int  # no other group of its iteration has this number
    prompt: Prompt
    turns: tuple[Turn, ...]  # none only if it failed before its first
    reply: str  # the last turn, as text
    reward: float = 0.0  # NaN if it failed, and is to be left out
    outcomes: Mapping[str, Outcome] = field(default_factory=dict)  # by verifier, unweighted
    cause: str | None = None  # of its failure
    chat_log: ChatLog | None = None  # with an agent
    ran_out: bool = False  # of room for another turn
    position: int | None = None  # of its row, in the stream of training rows

    @property
    def last_turn(self) -> Turn:
        nothing = np.zeros(0, int)
        return self.turns[-1] if self.turns else Turn(self.prompt.ids, nothing, np.zeros(0), nothing, "stop")

    @property
    def num_sampled(self) -> int:
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def length(self) -> int:
        """How far it went past its prompt, tools' results included. Schemas count as prompt."""
        longest = max(len(turn.context) + len(turn.ids) for turn in self.turns)
        return longest - max(len(self.turns[0].context), len(self.prompt.ids))

    @property
    def is_rewarded(self) -> bool:
        """With a teacher, nothing needs to score it, and its reward then stays 0."""
        return not self.cause and bool(self.outcomes or self.reward)

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason == "length"

    @property
    def finish_reason(self) -> str:
        return "length" if self.ran_out else self.last_turn.finish_reason

    def as_row(self) -> dict[str, Any]:
        """What every log says of an episode."""
        turn, outcomes = self.last_turn, self.outcomes.items()
        scores = {name: outcome.score for name, outcome in outcomes}
        extras = {
            f"{name}/{key}": value for name, outcome in outcomes for key, value in outcome.extras.items()
        }
        texts = {name: value for name, value in extras.items() if isinstance(value, str)}
        return {
            "group": self.group,
            "reward": self.reward,
            "prompt": self.prompt.text,
            "response": self.reply,
            "label": self.prompt.label,
            "source": self.prompt.source,
            "scores": scores | {name: value for name, value in extras.items() if name not in texts},
            "finish_reason": self.finish_reason,
            **({"remarks": texts} if texts else {}),
            "prompt_ids": turn.context.tolist(),  # after the text, which is what people open the file for
            "response_ids": turn.ids.tolist(),
            **(self.chat_log.as_row() if self.chat_log else {}),
        }

    def sampling(self) -> dict[str, Any]:
        turn = self.last_turn
        log_probs, versions = turn.log_probs.tolist(), turn.versions.tolist()
        return {"position": self.position, "sampler_log_probs": log_probs, "versions": versions}


Group = list[Episode]


def as_samples(episodes: Sequence[Episode]) -> list[Sample]:
    """One for each, whose outputs and targets are those of its turns' sampled ids, end to end."""
    samples = []
    for episode in episodes:
        sample = Sample.of_turns(episode.group, [(turn.context, turn.ids) for turn in episode.turns])
        if routed := [(turn.versions, turn.routes) for turn in episode.turns if turn.routes]:
            sample = with_routes(sample, routed)
        log_probs = np.concatenate([turn.log_probs for turn in episode.turns])
        samples.append(sample.with_targets(sampler_log_prob=log_probs))
    return samples
