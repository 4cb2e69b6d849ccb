"""Episodes of random tokens whose turns continue, fork and run side by side, under one system prompt."""

from collections.abc import Sequence

import numpy as np

from mindspeed_rl_port.packing.sample import Ints, Sample

Turns = list[tuple[Ints, Ints]]  # each turn's context and sampled ids


def forest_batch(vocab_size: int, first_group: int, seed: int = 0) -> list[Sample]:
    """Three groups of two. Their common stretches are just long enough to be shared, at three depths."""
    generator = np.random.default_rng([seed, first_group])

    def new(length: int) -> Ints:
        return generator.integers(0, vocab_size, length)

    def joined(*parts: Ints) -> Ints:
        return np.concatenate(parts)

    def continued(prompt: Ints, opening: Ints) -> Turns:
        return [(prompt, opening), (joined(prompt, opening, new(2)), new(3))]

    def forked(prompt: Ints, opening: Ints) -> Turns:
        """The last context drops the end of what was sampled before."""
        history, ids = joined(prompt, opening, new(2)), new(7)
        return [(prompt, opening), (history, ids), (joined(history, ids[:5], new(1)), new(2))]

    def parallel(prompt: Ints) -> Turns:
        return [(prompt, new(3)), (new(2), new(2)), (prompt, new(1))]

    system, opening = new(6), new(8)
    first, second = joined(system, new(3)), joined(system, new(5))
    groups = [
        (parallel(system), continued(system, new(1))),
        (continued(first, opening), forked(first, opening)),  # both sampled the same ids at first
        (forked(second, new(1)), parallel(second)),
    ]
    return [
        Sample.of_turns(number, turns) for number, group in enumerate(groups, first_group) for turns in group
    ]


def ladder_batch(vocab_size: int, first_group: int, prompts: Sequence[int], seed: int = 0) -> list[Sample]:
    """Prompts of these lengths from one text, so each shared segment is the step from one to the next."""
    generator = np.random.default_rng([seed, first_group])
    text = generator.integers(0, vocab_size, max(prompts) + 1)
    return [
        # The first token of each response parts from the text, and from the other response.
        Sample(group, text[:length], (text[length] + np.arange(size, 2 * size)) % vocab_size)
        for group, length in enumerate(prompts, first_group)
        for size in (1, 3)
    ]
