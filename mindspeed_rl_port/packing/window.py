"""What each ring rank needs under a sliding window. Computed from lengths alone.

A piece of a segment attends to itself and to the window - 1 tokens before it, wherever those are: in its
ancestors, or on other ranks. What a rank fetches from others is its *halo*, and follows its own rows.
"""

from typing import NamedTuple

import numpy as np

from mindspeed_rl_port.packing.layout import Layout, ranges
from mindspeed_rl_port.packing.sample import Ints


class WindowBlocks(NamedTuple):
    """One block for each of a ring rank's pieces. Their queries are its real rows, in order."""

    query_lengths: Ints
    key_lengths: Ints
    keys: Ints  # the blocks' key rows, end to end. A row may be in several blocks
    sent: list[Ints]  # [ring rank] the rows that are in that rank's halo
    received: list[int]  # [ring rank] how many of its rows are in this rank's halo
    has_halo: bool  # on any rank


def window_blocks(layout: Layout, window: int, ring_rank: int) -> WindowBlocks:
    pieces = [_pieces(layout, rank) for rank in range(layout.ring_size)]
    owners, rows = np.empty((2, layout.lengths.sum()), np.int64)  # of each token of the plain stream
    for rank, (_, starts, lengths) in enumerate(pieces):
        held = ranges(starts, lengths)
        owners[held], rows[held] = rank, np.arange(len(held))
    seen = [_seen(layout, window, *of_rank) for of_rank in pieces]
    halos = [np.unique(tokens[owners[tokens] != rank]) for rank, (tokens, _) in enumerate(seen)]
    sent = [rows[halo[owners[halo] == ring_rank]] for halo in halos]
    halo, (tokens, key_lengths) = halos[ring_rank], seen[ring_rank]
    in_order_of_arrival = halo[np.argsort(owners[halo], kind="stable")]
    rows[in_order_of_arrival] = layout.rows_per_rank * layout.ulysses_size + np.arange(len(halo))
    received = np.bincount(owners[halo], minlength=layout.ring_size).tolist()
    return WindowBlocks(pieces[ring_rank][2], key_lengths, rows[tokens], sent, received, any(map(len, halos)))


def _pieces(layout: Layout, ring_rank: int) -> tuple[Ints, Ints, Ints]:
    """The segments, starts and lengths of those that hold tokens. Two of a segment that touch are one."""
    starts, lengths = layout.pieces(ring_rank)
    touch = starts[:, 0] + lengths[:, 0] == starts[:, 1]
    lengths = np.where(touch[:, None], lengths.sum(axis=1, keepdims=True) * [1, 0], lengths)
    filled = np.nonzero(lengths)
    return filled[0], starts[filled], lengths[filled]


def _seen(layout: Layout, window: int, segments: Ints, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """The tokens of the plain stream that each piece sees, end to end, and how many those are."""
    segment_ends: Ints = np.cumsum(layout.lengths)
    counts = lengths + np.minimum(layout.positions[starts], window - 1)
    ends: Ints = starts + lengths
    missing: Ints = counts
    runs: list[tuple[Ints, Ints]] = []
    while not runs or missing.any():  # from each piece's end, back through its ancestors
        taken = np.minimum(missing, ends - (segment_ends - layout.lengths)[segments])
        runs.insert(0, (ends - taken, taken))
        missing, segments = missing - taken, layout.parents[segments]
        ends = segment_ends[segments]
    run_starts, run_lengths = (np.column_stack(column).ravel() for column in zip(*runs, strict=True))
    return ranges(run_starts, run_lengths), counts
