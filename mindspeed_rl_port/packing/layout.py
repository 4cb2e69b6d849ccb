"""Where each token of a micro-batch lives, and which tokens it sees. Computed from lengths alone.

The *plain stream* is all segments end to end. Each segment is cut into 2 * ring_size pieces, and
ring rank r holds pieces r and 2 * ring_size - 1 - r of every segment, which evens out causal work.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mindspeed_rl_port.packing.sample import Ints

NONE = -1


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """The concatenation of arange(start, start + length) for each pair."""
    return np.repeat(starts - _starts(lengths), lengths) + np.arange(lengths.sum())


def _starts(lengths: Ints) -> Ints:
    return np.cumsum(lengths, axis=0) - lengths


@dataclass(frozen=True, eq=False)
class Blocks:
    """One kernel call: run i of the query rows attends to run i of the key rows. No run is empty."""

    causal: bool
    query_starts: Ints
    query_lengths: Ints
    key_starts: Ints
    key_lengths: Ints


@dataclass(frozen=True, eq=False)
class Layout:
    """A segment is causal within itself and sees all of its ancestors. Its descendants follow it directly."""

    lengths: Ints  # [segment]
    parents: Ints  # [segment], or NONE
    ring_size: int = 1
    ulysses_size: int = 1
    tensor_size: int = 1

    def _sum_over_ancestors(self, values: Ints) -> Ints:
        totals, above = np.zeros_like(values), self.parents
        while (has_more := above != NONE).any():
            totals += np.where(has_more, values[above], 0)
            above = np.where(has_more, self.parents[above], NONE)
        return totals

    @cached_property
    def _levels(self) -> list[tuple[Ints, Ints]]:
        """For each depth but the last: its segments, and the last segment of the subtree of each."""
        depths, levels = self._sum_over_ancestors(np.ones_like(self.parents)), []
        for depth in range(depths.max(initial=0)):
            heads = np.flatnonzero(depths <= depth)
            lasts, here = np.append(heads[1:], len(depths)) - 1, depths[heads] == depth
            children = np.flatnonzero(depths == depth + 1)
            latest = heads[np.searchsorted(heads, children) - 1]
            assert np.array_equal(self.parents[children], latest), "descendants follow their ancestor"
            levels.append((heads[here], lasts[here]))
        return levels

    @cached_property
    def _held(self) -> Ints:
        """[segment, ring rank] token counts. Remainders are dealt in turn, which keeps ranks level."""
        turn = (np.arange(self.ring_size) - _starts(self.lengths)[:, None]) % self.ring_size
        return (self.lengths[:, None] + self.ring_size - 1 - turn) // self.ring_size

    @cached_property
    def rows_per_rank(self) -> int:
        """The length of every context-parallel rank's stream: a positive multiple of TP."""
        longest = max(int(self._held.sum(axis=0).max()), 1)
        return -(-longest // (self.ulysses_size * self.tensor_size)) * self.tensor_size

    @cached_property
    def positions(self) -> Ints:
        """Each plain-stream token's position in its own sequence."""
        return ranges(self._sum_over_ancestors(self.lengths), self.lengths)

    def pieces(self, ring_rank: int) -> tuple[Ints, Ints]:
        """A ring rank's [segment, early or late] pieces, as starts in the plain stream and lengths."""
        early = self._held // 2
        late = self._held - early
        segment_starts = _starts(self.lengths)
        early_starts = segment_starts + early[:, :ring_rank].sum(axis=1)
        late_starts = segment_starts + self.lengths - late[:, : ring_rank + 1].sum(axis=1)
        lengths = np.column_stack([early[:, ring_rank], late[:, ring_rank]])
        return np.column_stack([early_starts, late_starts]), lengths

    def sources(self, cp_rank: int) -> Ints:
        """For each row of a rank's stream, its index in the plain stream, or NONE for end padding."""
        ring_rank, ulysses_rank = divmod(cp_rank, self.ulysses_size)
        real = ranges(*(column.ravel() for column in self.pieces(ring_rank)))
        stream = np.full(self.rows_per_rank * self.ulysses_size, NONE)
        stream[: len(real)] = real
        return stream.reshape(self.ulysses_size, -1)[ulysses_rank]

    def blocks(self, query_rank: int, key_rank: int) -> list[Blocks]:
        """What one ring rank's queries see of another's keys, in one kernel call and one for each depth."""
        queries, keys = self._held[:, query_rank], self._held[:, key_rank]
        query_starts, key_starts = _starts(queries), _starts(keys)
        # Keys from a lower rank: only their early piece comes first, and before both of ours.
        # Keys from a higher rank: both lie between our two pieces.
        skipped = queries // 2 if key_rank > query_rank else np.zeros_like(queries)
        visible = keys // 2 if key_rank < query_rank else keys
        own = (query_starts + skipped, queries - skipped, key_starts, visible)

        query_ends, inherited = query_starts + queries, []
        for segments, lasts in self._levels:
            of_descendants = query_ends[lasts] - query_ends[segments]
            inherited.append((query_ends[segments], of_descendants, key_starts[segments], keys[segments]))

        calls = []
        for runs in (own, *inherited):
            filled = (runs[1] > 0) & (runs[3] > 0)
            if filled.any():
                causal = runs is own and key_rank == query_rank
                calls.append(Blocks(causal, *(column[filled] for column in runs)))
        return calls
