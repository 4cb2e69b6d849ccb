"""A micro-batch as one plain stream of tokens, with labels shifted before any split."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from mindspeed_rl_port.packing.layout import NONE
from mindspeed_rl_port.packing.sample import Ints, Sample


@dataclass(frozen=True, eq=False)
class Stream:
    tokens: Ints
    labels: Ints  # the next token where that is scored, else NONE
    lengths: Ints  # [segment]
    parents: Ints  # [segment]
    num_real: int  # tokens before the pad segments


def build_stream(samples: Sequence[Sample], share_prompt: bool, remove_padding: bool) -> Stream:
    """Scored tokens come in the order of `samples`. A sample's last token is a label only, never an input."""
    tokens: list[Ints] = []
    labels: list[Ints] = []
    parents: list[int] = []

    def add_segment(inputs: Ints, last_labels: Ints, parent: int) -> None:
        tokens.append(inputs)
        labels.append(np.concatenate([np.full(len(inputs) - len(last_labels), NONE), last_labels]))
        parents.append(parent)

    nothing = np.zeros(0, np.int64)
    for _, neighbours in groupby(samples, key=lambda sample: sample.group):
        group = list(neighbours)
        prompt, parent = group[0].prompt, NONE
        if share_prompt and len(group) > 1:
            # The prompt's last token has a different label in each response, so each child repeats it.
            parent = len(parents)
            add_segment(prompt[:-1], nothing, NONE)
            prompt = prompt[-1:]
        for sample in group:
            scored = True if sample.scored is None else sample.scored
            inputs = np.concatenate([prompt, sample.response[:-1]])
            add_segment(inputs, np.where(scored, sample.response, NONE), parent)

    num_real = sum(map(len, tokens))
    if not remove_padding:
        longest = max((sample.length for sample in samples), default=0)
        for sample in samples:
            add_segment(np.zeros(longest - sample.length, np.int64), nothing, NONE)
    return Stream(
        tokens=np.concatenate([nothing, *tokens]),
        labels=np.concatenate([nothing, *labels]),
        lengths=np.array([len(segment) for segment in tokens], np.int64),
        parents=np.array(parents, np.int64),
        num_real=num_real,
    )
