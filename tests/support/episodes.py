"""Random episodes, as each turn's context and sampled ids."""

import numpy as np

from mindspeed_rl_port.families.delta import CHUNK
from mindspeed_rl_port.packing.sample import Sample


def draw_episodes(rng, vocab_size, groups, longest=12, most_turns=5, group_size=None):
    """(group, turns) for each. `longest` bounds each new stretch of tokens, and a prompt has two."""

    def new():
        return rng.integers(0, vocab_size, rng.choice([1, 2, longest, rng.integers(1, longest + 1)]))

    def next_context(turns):
        earlier = np.concatenate(turns[rng.integers(len(turns))])
        match rng.choice(["continued", "continued", "forked", "inside", "parallel", "unrelated"]):
            case "continued":
                return np.concatenate([*(turns[-1] if rng.random() < 0.7 else [earlier]), new()[1:]])
            case "forked":
                return np.concatenate([earlier[: rng.integers(len(earlier) + 1)], new()])
            case "inside":
                return earlier[: rng.integers(len(earlier)) + 1]
            case "parallel":
                return turns[-1][0]
        return np.concatenate([systems[rng.integers(3)], new()])

    systems, episodes = [new(), new(), new()[:0]], []
    for group in range(groups):
        prompt, usual = np.concatenate([systems[rng.choice([0, 0, 1, 2])], new()]), new()
        for _ in range(group_size or rng.integers(1, 5)):
            turns = [(prompt, usual if rng.random() < 0.3 else new())]
            for _ in range(rng.integers(most_turns)):
                turns.append((next_context(turns), new()))
            episodes.append((group, turns))
    return episodes


def samples_of(episodes, first_group=0):
    return [Sample.of_turns(first_group + group, turns) for group, turns in episodes]


def around_a_chunk(rng, vocab_size, group):
    """Two episodes on one prompt that ends near the end of a delta net's first or second chunk."""
    ids = rng.integers(0, vocab_size, CHUNK * rng.choice([1, 1, 2]) + rng.integers(-4, 3))
    episodes = []
    for first in (0, 1):
        later = rng.integers(0, vocab_size, 3)
        turns = [(ids, np.array([first])), (np.concatenate([ids, [first], later[:1]]), later[1:])]
        episodes.append(Sample.of_turns(group, turns))
    return episodes
