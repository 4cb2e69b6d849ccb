"""Which prefixes of a batch are computed once: a trie over all its branches, cut where that pays.

A *position* is an input token with its label, which is the next token, and its `inputs`. Branches share
a position only if all of these agree, there and before it. So where they part, each repeats one token.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, count, pairwise

import numpy as np

from mindspeed_rl_port.packing.sample import Sample, Segment, common_length

MOST_ANCESTORS = 16  # each is one more kernel call, in every layer and ring step
# What a shared segment costs, in tokens computed: for each child, and for each token that attends to it.
CHILD_COST, DESCENDANT_COST = 4, 1 / 32


def with_sharing(samples: Sequence[Sample]) -> list[Sample]:
    """The samples with their shared segments. Any of them can then make a micro-batch, of a known size."""
    trie, price = _Trie(samples), 1
    while max(map(len, found := trie.segments(price)), default=0) > MOST_ANCESTORS:
        price *= 2
    branches = iter(found)
    return [replace(s, shared=tuple(next(branches) for _ in range(len(s.forks) + 1))) for s in samples]


def _as_bytes(sample: Sample) -> list[bytes]:
    """Each branch, as one record for each token: its id, and the inputs of the position before it."""
    ids = np.concatenate([sample.prompt, sample.response], dtype=np.int32, casting="unsafe")
    branches = sample.by_branch(ids.view(np.uint8).reshape(len(ids), -1))
    for name in sorted(sample.inputs):
        rows = np.ascontiguousarray(sample.inputs[name]).reshape(len(ids) - 1, -1).view(np.uint8)
        branches = [
            np.hstack([records, np.pad(own[: len(records) - 1], ((1, 0), (0, 0)))])
            for records, own in zip(branches, sample.by_branch(rows), strict=True)
        ]
    return [records.tobytes() for records in branches]


class _Trie:
    """With the branches sorted, a node is a range of them, and ends where two neighbours in it part."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        texts = [text for sample in samples for text in _as_bytes(sample)]
        lengths = [length for sample in samples for length in sample.branch_lengths]
        prompts = [len(sample.prompt) - 1 for sample in samples for _ in range(len(sample.forks) + 1)]
        self._order = order = sorted(range(len(texts)), key=texts.__getitem__)
        self._prompts = [prompts[branch] for branch in order]
        self._common = [0]  # the positions that each branch has in common with the one before it
        for before, branch in pairwise(order):
            alike = common_length(*(np.frombuffer(texts[each], np.uint8) for each in (before, branch)))
            self._common.append(max(alike // (len(texts[branch]) // lengths[branch]) - 1, 0))
        new = (lengths[branch] - 1 - common for branch, common in zip(order, self._common, strict=False))
        self._distinct = [0, *accumulate(new)]

    def segments(self, price: int) -> list[tuple[Segment, ...]]:
        """For each branch, those that save `price` times their cost. Others are repeated in each child."""
        found: list[tuple[Segment, ...]] = [()] * len(self._order)
        nodes: list[tuple[int, int, tuple[Segment, ...]]] = [(0, len(found), ())] if found else []
        numbers = count()
        while nodes:
            first, stop, above = nodes.pop()
            if stop - first == 1:
                found[self._order[first]] = above
                continue
            start, end = above[-1].end if above else 0, min(self._common[first + 1 : stop])
            partings = [place for place in range(first + 1, stop) if self._common[place] == end]
            descendants = self._distinct[stop] - self._distinct[first] + self._common[first] - end
            saving = len(partings) * (end - start)
            cost = len(partings) * CHILD_COST + descendants * DESCENDANT_COST
            # A prompt is shared however short it is, since token budgets are chosen with that in mind.
            is_prompt = price == 1 and any(start < prompt <= end for prompt in self._prompts[first:stop])
            if is_prompt or saving > price * cost:
                above = (*above, Segment(next(numbers), start, end))
            nodes += [(*child, above) for child in pairwise([first, *partings, stop])]
        return found
