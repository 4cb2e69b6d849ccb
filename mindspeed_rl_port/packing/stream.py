"""A micro-batch as one plain stream of tokens, with labels shifted before any split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspeed_rl_port.packing.layout import NONE
from mindspeed_rl_port.packing.sample import Ints, Sample


@dataclass(frozen=True, eq=False)
class Stream:
    tokens: Ints
    labels: Ints  # the next token where that is scored, else NONE
    inputs: Mapping[str, NDArray[Any]]  # the samples' own, a row for each real token. Empty in a filler
    lengths: Ints  # [segment]
    parents: Ints  # [segment]
    num_real: int  # tokens before the pad segments


def build_stream(samples: Sequence[Sample], share_prompt: bool, remove_padding: bool) -> Stream:
    """Scored tokens come in the order of `samples`. A sample's last token is a label only, never an input."""
    tokens: list[Ints] = []
    labels: list[Ints] = []
    inputs: dict[str, list[NDArray[Any]]] = {name: [] for sample in samples for name in sample.inputs}
    parents: list[int] = []

    def add_segment(sample: Sample, start: int, end: int, parent: int) -> None:
        scored = True if sample.scored is None else sample.scored
        unlabelled = np.full(len(sample.prompt) - 1, NONE)
        tokens.append(np.concatenate([sample.prompt, sample.response])[start:end])
        labels.append(np.concatenate([unlabelled, np.where(scored, sample.response, NONE)])[start:end])
        for name, rows in inputs.items():
            assert len(sample.inputs[name]) == sample.length - 1, f"{name} needs a row for each input token"
            rows.append(sample.inputs[name][start:end])
        parents.append(parent)

    for _, neighbours in groupby(samples, key=lambda sample: sample.group):
        first, *others = neighbours
        shared, parent = 0, NONE
        if share_prompt and others:
            # The prompt's last token has a different label in each response, so each child repeats it.
            shared, parent = len(first.prompt) - 1, len(parents)
            assert all(_start_alike(first, other, shared) for other in others), "a group has one prompt"
            add_segment(first, 0, shared, NONE)
        for sample in (first, *others):
            add_segment(sample, shared, sample.length - 1, parent)

    num_real = sum(map(len, tokens))
    if not remove_padding:
        longest = max((sample.length for sample in samples), default=0)
        for sample in samples:
            tokens.append(np.zeros(longest - sample.length, np.int64))
            labels.append(np.full(longest - sample.length, NONE))
            parents.append(NONE)
    nothing = np.zeros(0, np.int64)
    return Stream(
        tokens=np.concatenate([nothing, *tokens]),
        labels=np.concatenate([nothing, *labels]),
        inputs={name: np.concatenate(rows) for name, rows in inputs.items()},
        lengths=np.array([len(segment) for segment in tokens], np.int64),
        parents=np.array(parents, np.int64),
        num_real=num_real,
    )


def _start_alike(first: Sample, other: Sample, shared: int) -> bool:
    same_inputs = (
        np.array_equal(rows[:shared], other.inputs[name][:shared]) for name, rows in first.inputs.items()
    )
    return np.array_equal(first.prompt, other.prompt) and all(same_inputs)
