"""Split a batch over data-parallel ranks and micro-batches, from lengths alone."""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from mindspeed_rl_port.packing.sample import Sample

Plan = list[list[list[int]]]  # [data-parallel rank][micro-batch] -> indices of samples

# Cutting a group repeats its prompt, so a rank may go this far above its fair share instead.
_SLACK = 1.01


@dataclass(frozen=True)
class _Unit:
    """Samples that stay together: one sample, or a preference pair."""

    indices: tuple[int, ...]
    tokens: int
    work: float


@dataclass
class _Part:
    """Units that share one copy of a prompt. `tokens` and `work` start as that copy's."""

    tokens: int
    work: float
    units: list[_Unit] = field(default_factory=list)
    rows: int = 0

    def add(self, unit: _Unit) -> None:
        self.units.append(unit)
        self.tokens += unit.tokens
        self.work += unit.work
        self.rows += len(unit.indices)

    def pop(self) -> _Unit:
        unit = self.units.pop()
        self.tokens -= unit.tokens
        self.work -= unit.work
        self.rows -= len(unit.indices)
        return unit

    def emptied(self) -> "_Part":
        return _Part(
            self.tokens - sum(unit.tokens for unit in self.units),
            self.work - sum(unit.work for unit in self.units),
        )


@dataclass(frozen=True)
class Planner:
    ranks: int
    max_tokens: float = math.inf  # real tokens in a micro-batch; a shared prompt counts once
    max_rows: float = math.inf
    count_multiple: int = 1  # an interleaved pipeline takes micro-batches in whole rounds
    share_prompt: bool = True
    whole_groups: bool = False  # for losses that compare the samples of a group
    attention_span: float = math.inf  # the context length at which attention costs as much as the rest

    def plan(self, samples: Sequence[Sample]) -> Plan:
        """Every rank gets the same number of micro-batches. An empty one is a filler."""
        per_rank = self._balance(list(self._groups(samples)))
        parts = [[part for group in groups for part in self._cut(group)] for groups in per_rank]
        tight = [self._pack_tightly(rank_parts) for rank_parts in parts]
        count = -(-max(1, *map(len, tight)) // self.count_multiple) * self.count_multiple
        plan = []
        for rank_parts, fallback in zip(parts, tight, strict=True):
            bins = self._pack_evenly(rank_parts, count) or fallback + [[]] * (count - len(fallback))
            plan.append([sorted(i for p in parts for u in p.units for i in u.indices) for parts in bins])
        return plan

    def work(self, tokens: int, context: int = 0) -> float:
        """The cost of `tokens` causal tokens that also see `context` earlier ones."""
        return tokens * (1 + (context + tokens / 2) / self.attention_span)

    def _groups(self, samples: Sequence[Sample]) -> Iterator[_Part]:
        for _, neighbours in groupby(range(len(samples)), key=lambda index: samples[index].group):
            indices = tuple(neighbours)
            shared = len(samples[indices[0]].prompt) if self.share_prompt else 0
            group = _Part(shared, self.work(shared))
            for together in [indices] if self.whole_groups else [(index,) for index in indices]:
                own = [samples[index].length - shared for index in together]
                group.add(_Unit(together, sum(own), sum(self.work(tokens, shared) for tokens in own)))
                if not self.share_prompt:
                    yield group
                    group = _Part(0, 0)
            if group.units:
                yield group

    def _balance(self, groups: list[_Part]) -> list[list[_Part]]:
        """Heaviest group to the lightest rank. What would overload that rank goes back in the queue."""
        total = sum(group.work for group in groups)
        queue = [(-group.work, order, group) for order, group in enumerate(groups)]
        heapq.heapify(queue)
        loads = [(0.0, rank) for rank in range(self.ranks)]
        assigned: list[list[_Part]] = [[] for _ in range(self.ranks)]
        while queue:
            _, order, group = heapq.heappop(queue)
            load, rank = loads[0]
            rest = group.emptied()
            prompt_work = rest.work
            group.units.sort(key=lambda unit: -unit.work)
            fair = (total + prompt_work) / self.ranks * _SLACK
            while len(group.units) > 1 and load + group.work > fair:
                rest.add(group.pop())
            if rest.units:
                total += prompt_work
                heapq.heappush(queue, (-rest.work, order, rest))
            assigned[rank].append(group)
            heapq.heapreplace(loads, (load + group.work, rank))
        return assigned

    def _fits(self, tokens: int, rows: int) -> bool:
        return tokens <= self.max_tokens and rows <= self.max_rows

    def _cut(self, group: _Part) -> list[_Part]:
        """Parts that each fit one micro-batch."""
        parts: list[_Part] = []
        for unit in group.units:
            rows = len(unit.indices)
            part = next((p for p in parts if self._fits(p.tokens + unit.tokens, p.rows + rows)), None)
            if part is None:
                parts.append(part := group.emptied())
            part.add(unit)
            assert self._fits(part.tokens, part.rows), "the config rules let an overlong sample through"
        return parts

    def _pack_tightly(self, parts: list[_Part]) -> list[list[_Part]]:
        """Best fit, largest first: few micro-batches."""
        bins: list[list[_Part]] = []
        open_bins: list[tuple[int, int, int]] = []  # (-tokens, rows, index), fullest first
        for part in sorted(parts, key=lambda part: -part.tokens):
            first = bisect_left(open_bins, (part.tokens - self.max_tokens,))
            with_room = (
                i for i in range(first, len(open_bins)) if open_bins[i][1] + part.rows <= self.max_rows
            )
            slot = next(with_room, None)
            if slot is None:
                bins.append([])
            used, rows, index = (0, 0, len(bins) - 1) if slot is None else open_bins.pop(slot)
            bins[index].append(part)
            if rows + part.rows < self.max_rows:
                insort(open_bins, (used - part.tokens, rows + part.rows, index))
        return bins

    def _pack_evenly(self, parts: list[_Part], count: int) -> list[list[_Part]] | None:
        """Largest first into the emptiest of `count` micro-batches, or None if a part does not fit there."""
        bins: list[list[_Part]] = [[] for _ in range(count)]
        loads = [(0, 0, index) for index in range(count)]
        for part in sorted(parts, key=lambda part: -part.tokens):
            tokens, rows, index = heapq.heappop(loads)
            tokens, rows = tokens + part.tokens, rows + part.rows
            if not self._fits(tokens, rows):
                return None
            bins[index].append(part)
            if rows < self.max_rows:
                heapq.heappush(loads, (tokens, rows, index))
        return bins
