"""A micro-batch as one plain stream of tokens, with labels shifted before any split."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindspeed_rl_port.packing.layout import NONE
from mindspeed_rl_port.packing.sample import Ints, Sample, Segment


@dataclass(frozen=True, eq=False)
class Stream:
    tokens: Ints
    labels: Ints  # the next token where that is scored, else NONE
    outputs: Ints  # [output] the token whose label it scores, in the order of the samples. Some may repeat
    inputs: Mapping[str, NDArray[Any]]  # the samples' own, a row for each real token. Empty in a filler
    lengths: Ints  # [segment]
    parents: Ints  # [segment]
    num_real: int  # tokens before the pad segments


class _Branch(NamedTuple):
    ids: Ints  # the last is a label only, never an input
    scored: Ints  # the positions whose labels this branch scores
    inputs: Mapping[str, NDArray[Any]]
    shared: tuple[Segment, ...]


def build_stream(samples: Sequence[Sample], remove_padding: bool) -> Stream:
    """A forest, in which each of the samples' shared segments appears once, ahead of its descendants."""
    branches = [branch for sample in samples for branch in _branches(sample)]
    pieces, parents, paths = _forest(branches)
    nothing = np.zeros(0, np.int64)
    tokens = np.concatenate([nothing, *(branch.ids[span] for branch, span in pieces)])
    following = np.concatenate([nothing, *(branch.ids[1:][span] for branch, span in pieces)])
    lengths = [span.stop - span.start for _, span in pieces]

    starts, scored = np.cumsum([0, *lengths]), [nothing]
    for branch, path in zip(branches, paths, strict=True):
        places = np.concatenate([np.arange(starts[segment], starts[segment + 1]) for segment in path])
        assert np.array_equal(following[places], branch.ids[1:]), "these segments are another batch's"
        scored.append(places[branch.scored])
    outputs = np.concatenate(scored)

    longest = max((len(branch.ids) for branch in branches), default=0)
    padding = [] if remove_padding else [longest - len(branch.ids) for branch in branches]
    labels = np.full(len(tokens) + sum(padding), NONE)
    labels[outputs] = following[outputs]
    names = {name: None for sample in samples for name in sample.inputs}
    return Stream(
        tokens=np.pad(tokens, (0, sum(padding))),
        labels=labels,
        outputs=outputs,
        inputs={
            name: np.concatenate([branch.inputs[name][span] for branch, span in pieces]) for name in names
        },
        lengths=np.array(lengths + padding, np.int64),
        parents=np.array(parents + [NONE] * len(padding), np.int64),
        num_real=len(tokens),
    )


def _branches(sample: Sample) -> Iterator[_Branch]:
    assert all(len(rows) == sample.length - 1 for rows in sample.inputs.values()), "one row for each input"
    is_scored = np.zeros(sample.length, bool)
    is_scored[len(sample.prompt) :] = True if sample.scored is None else sample.scored
    marks, kept = sample.by_branch(is_scored), [0, *(fork.kept for fork in sample.forks)]
    inputs = {name: sample.by_branch(rows) for name, rows in sample.inputs.items()}
    for number, ids in enumerate(sample.by_branch(np.concatenate([sample.prompt, sample.response]))):
        # What a branch keeps of an earlier one is context here, and is scored there.
        scored = np.flatnonzero(marks[number][kept[number] :]) + kept[number] - 1
        own_inputs = {name: rows[number] for name, rows in inputs.items()}
        yield _Branch(ids, scored, own_inputs, sample.shared_by_branch[number])


def _forest(branches: Sequence[_Branch]) -> tuple[list[tuple[_Branch, slice]], list[int], list[list[int]]]:
    """Each segment's positions in one of its branches, each segment's parent, and each branch's segments."""
    users = Counter(segment for branch in branches for segment in branch.shared)
    pieces: list[tuple[_Branch, slice]] = []
    parents: list[int] = []
    paths: list[list[int]] = [[] for _ in branches]
    placed: dict[Segment, int] = {}
    for number in sorted(range(len(branches)), key=lambda number: branches[number].shared):
        branch, path, start = branches[number], paths[number], 0
        chain = [*branch.shared, Segment(-1 - number, 0, len(branch.ids) - 1)]
        users[chain[-1]] = 1
        for segment, below in zip(chain, [*chain[1:], None], strict=True):
            if below and users[below] == users[segment]:
                continue  # nothing parts here in this micro-batch, so the two are one segment
            if segment not in placed:
                placed[segment] = len(pieces)
                pieces.append((branch, slice(start, segment.end)))
                parents.append(path[-1] if path else NONE)
            path.append(placed[segment])
            start = segment.end
    return pieces, parents, paths
