"""Split a batch over data-parallel ranks and micro-batches, from lengths and shared segments alone."""

import heapq
import math
from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from mindspeed_rl_port.packing.sample import Sample, Segment

Plan = list[list[list[int]]]  # [data-parallel rank][micro-batch] -> indices of samples

# Cutting a tree repeats its prefix, so a rank may go this far above its fair share instead.
_SLACK = 1.01


class OverBudgetError(Exception):
    """Samples that must stay together need a larger micro-batch."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


def _tokens(start: int, end: int) -> int:
    """A sequence has one more token than it has positions, and a budget counts that too."""
    return end - start + (start == 0)


def _shared_tokens(segments: Iterable[Segment]) -> int:
    return sum(_tokens(start, end) for _, start, end in segments)


class _Part(NamedTuple):
    """Samples that go into one micro-batch."""

    indices: list[int]
    shared: frozenset[Segment]
    tokens: int  # with one copy of each shared segment


def _joined(parts: Sequence[_Part]) -> _Part:
    if len(parts) == 1:
        return parts[0]
    shared = frozenset[Segment]().union(*(part.shared for part in parts))
    own = sum(part.tokens - _shared_tokens(part.shared) for part in parts)
    return _Part([index for part in parts for index in part.indices], shared, own + _shared_tokens(shared))


def _common_tokens(parts: Sequence[_Part]) -> int:
    return _shared_tokens(frozenset.intersection(*(part.shared for part in parts))) if parts else 0


class _Unit(NamedTuple):
    """Samples that stay together: one sample, or a preference pair."""

    part: _Part
    path: tuple[Segment, ...]  # its place in the forest, which is its first branch's
    work: float  # without the shared segments'


@dataclass(frozen=True)
class Planner:
    ranks: int
    max_tokens: float = math.inf  # in a micro-batch; a shared segment counts once
    max_rows: float = math.inf  # samples in a micro-batch
    padded_length: int = 0  # if every branch is padded, the most that it is padded to
    count_multiple: int = 1  # an interleaved pipeline takes micro-batches in whole rounds
    whole_groups: bool = False  # for losses that compare the samples of a group
    attention_span: float = math.inf  # the context length at which attention costs as much as the rest

    def plan(self, samples: Sequence[Sample]) -> Plan:
        """Every rank gets the same number of micro-batches. An empty one is a filler."""
        units = list(self._units(samples))
        if (largest := max((unit.part.tokens for unit in units), default=0)) > self.max_tokens:
            raise OverBudgetError(largest)
        parts = [self._parts(own) for own in self._balance(_trees(units))]
        tight = [self._pack_tightly(own) for own in parts]
        count = -(-max(1, *map(len, tight)) // self.count_multiple) * self.count_multiple
        plan = []
        for own, fallback in zip(parts, tight, strict=True):
            bins = self._pack_evenly(own, count) or fallback + [[]] * (count - len(fallback))
            plan.append([sorted(index for part in held for index in part.indices) for held in bins])
        return plan

    def _work(self, start: int, end: int) -> float:
        """The cost of these positions, which also see all earlier ones."""
        tokens = _tokens(start, end)
        return tokens * (1 + (start + tokens / 2) / self.attention_span)

    def _shared_work(self, segments: Iterable[Segment]) -> float:
        return math.fsum(self._work(start, end) for _, start, end in segments)  # alike in any order

    def _units(self, samples: Sequence[Sample]) -> Iterator[_Unit]:
        for _, together in groupby(
            range(len(samples)), lambda i: samples[i].group if self.whole_groups else i
        ):
            indices = list(together)
            paths = [path for index in indices for path in samples[index].shared_by_branch]
            lengths = [length for index in indices for length in samples[index].branch_lengths]
            own = [(path[-1].end if path else 0, n - 1) for path, n in zip(paths, lengths, strict=True)]
            shared = frozenset(segment for path in paths for segment in path)
            padding = sum(max(self.padded_length - length, 0) for length in lengths)
            tokens = _shared_tokens(shared) + sum(_tokens(*span) for span in own) + padding
            yield _Unit(_Part(indices, shared, tokens), paths[0], sum(self._work(*span) for span in own))

    def _balance(self, trees: list[deque[_Unit]]) -> list[list[_Unit]]:
        """Heaviest tree to the lightest rank. What would overload that rank goes back in the queue."""
        works = [
            sum(unit.work for unit in tree) + self._shared_work({s for u in tree for s in u.part.shared})
            for tree in trees
        ]
        total, queue = sum(works), sorted((-work, number) for number, work in enumerate(works))
        loads = [(0.0, rank) for rank in range(self.ranks)]
        assigned: list[list[_Unit]] = [[] for _ in range(self.ranks)]
        held: list[set[Segment]] = [set() for _ in range(self.ranks)]
        while queue:
            (_, number), (before, rank) = heapq.heappop(queue), loads[0]
            tree, load, had = trees[number], before, len(assigned[rank])
            spared = self._shared_work(tree[0].part.shared & held[rank])
            fair = (total - spared + self._shared_work(tree[0].path[:1])) / self.ranks * _SLACK
            while tree:
                added = tree[0].work + self._shared_work(tree[0].part.shared - held[rank])
                if load + added > fair and len(assigned[rank]) > had:
                    break
                load += added
                held[rank] |= tree[0].part.shared
                assigned[rank].append(tree.popleft())
            repeated = self._shared_work(tree[0].part.shared & held[rank]) if tree else 0
            total += repeated - spared
            works[number] += repeated - spared - (load - before)
            if tree:
                heapq.heappush(queue, (-works[number], number))
            heapq.heapreplace(loads, (load, rank))
        return assigned

    def _parts(self, units: Sequence[_Unit], depth: int = 0) -> list[_Part]:
        """Below the first place where these units part, each subtree is packed on its own."""
        subtrees: dict[Segment | int, list[_Unit]] = defaultdict(list)
        for number, unit in enumerate(units):
            subtrees[unit.path[depth] if depth < len(unit.path) else number].append(unit)
        if len(subtrees) == 1 < len(units):
            return self._parts(units, depth + 1)
        parts: list[_Part] = []
        for first, *others in subtrees.values():
            bins = self._pack_tightly(self._parts([first, *others], depth + 1)) if others else [[first.part]]
            parts += map(_joined, bins)
        return parts

    def _pack_tightly(self, parts: list[_Part]) -> list[list[_Part]]:
        """Best fit, largest first: few micro-batches. Each holds one copy of what all the parts share."""
        bins: list[list[_Part]] = []
        open_bins: list[tuple[int, int, int]] = []  # (-tokens, rows, index), fullest first
        common = _common_tokens(parts)
        for part in sorted(parts, key=lambda part: -part.tokens):
            more_tokens, more_rows = part.tokens - common, len(part.indices)
            first = bisect_left(open_bins, (more_tokens - self.max_tokens,))
            with_room = (
                i for i in range(first, len(open_bins)) if open_bins[i][1] + more_rows <= self.max_rows
            )
            slot = next(with_room, None)
            if slot is None:
                bins.append([])
            used, rows, index = (-common, 0, len(bins) - 1) if slot is None else open_bins.pop(slot)
            bins[index].append(part)
            if rows + more_rows < self.max_rows:
                insort(open_bins, (used - more_tokens, rows + more_rows, index))
        return bins

    def _pack_evenly(self, parts: list[_Part], count: int) -> list[list[_Part]] | None:
        """Largest first into the emptiest of `count` micro-batches, or None if a part does not fit there."""
        bins: list[list[_Part]] = [[] for _ in range(count)]
        common = _common_tokens(parts)
        loads = [(common, 0, index) for index in range(count)]
        for part in sorted(parts, key=lambda part: -part.tokens):
            tokens, rows, index = heapq.heappop(loads)
            tokens, rows = tokens + part.tokens - common, rows + len(part.indices)
            if tokens > self.max_tokens or rows > self.max_rows:
                return None
            bins[index].append(part)
            if rows < self.max_rows:
                heapq.heappush(loads, (tokens, rows, index))
        return bins


def _trees(units: Sequence[_Unit]) -> list[deque[_Unit]]:
    """The units under each root. Each subtree's are neighbours, and the heavier come first."""
    below: dict[Segment, float] = defaultdict(float)
    for unit in units:
        for segment in unit.path:
            below[segment] += unit.work
    trees: dict[Segment | int, list[_Unit]] = defaultdict(list)
    for number, unit in enumerate(units):
        trees[unit.path[0] if unit.path else number].append(unit)

    def place(unit: _Unit) -> list[tuple[float, int]]:
        return [*((-below[segment], segment.number) for segment in unit.path), (-unit.work, -1)]

    return [deque(sorted(tree, key=place)) for tree in trees.values()]
