"""One attempt at one row, and the attempts that share a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.rollout.turns import Turn


@dataclass(frozen=True)
class Episode:
    group: int  # numbered within an iteration
    prompt: Prompt
    turns: tuple[Turn, ...]
    reply: str  # the last turn, as text
    reward: float = 0.0  # NaN if a verifier failed
    scores: Mapping[str, float] = field(default_factory=dict)  # by verifier, unweighted

    @property
    def num_sampled(self) -> int:
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def is_cut_off(self) -> bool:
        return self.turns[-1].finish_reason == "length"


Group = list[Episode]


def as_samples(episodes: Sequence[Episode]) -> list[Sample]:
    """One for each. Neighbours in a group share their context only where it is the same."""
    samples = []
    alike = groupby(episodes, lambda episode: (episode.group, episode.turns[0].context.tobytes()))
    for number, (_, neighbours) in enumerate(alike):
        for episode in neighbours:
            (turn,) = episode.turns  # a sample is one context and one response
            targets = {"sampler_log_prob": turn.log_probs}
            samples.append(Sample(number, turn.context, turn.ids, targets=targets))
    return samples
