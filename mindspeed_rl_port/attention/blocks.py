"""A layout's blocks as kernel calls, and the sums of their results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mindspeed_rl_port.attention.halo import Halo
from mindspeed_rl_port.devices.kernel import Spans, indices_on
from mindspeed_rl_port.packing.layout import Blocks, Layout, ranges
from mindspeed_rl_port.packing.sample import Ints
from mindspeed_rl_port.packing.window import window_blocks

Rows = slice | Tensor
# Under a window, every child has a copy of its parent's last keys. A call's keys are at most so many streams.
MOST_KEY_COPIES = 2


@dataclass(frozen=True, eq=False)
class Call:
    """One kernel call. No query row appears twice in it."""

    spans: Spans
    queries: Rows
    keys: Rows


@dataclass(frozen=True, eq=False)
class Schedule:
    """One ring rank's calls. A sum of two parts is rounded once anyway, so only longer ones need fp32."""

    steps: list[list[Call]]  # at step s, a rank holds the keys of the rank s places before it
    fp32_queries: bool  # for the output and the queries' gradient
    fp32_keys: bool
    halo: Halo | None = None


def schedule_of(layout: Layout, window: int | None, ring_rank: int, device: torch.device) -> Schedule:
    if window and layout.positions.max(initial=0) >= window:
        return _within_window(layout, window, ring_rank, device)
    key_ranks = ((ring_rank - step) % layout.ring_size for step in range(layout.ring_size))
    steps = [[_call(blocks, device) for blocks in layout.blocks(ring_rank, rank)] for rank in key_ranks]
    is_long = sum(map(len, steps)) > 2
    return Schedule(steps, is_long, is_long or layout.ring_size > 1)


def _call(blocks: Blocks, device: torch.device) -> Call:
    return Call(
        Spans(blocks.causal, tuple(blocks.query_lengths.tolist()), tuple(blocks.key_lengths.tolist())),
        _rows(ranges(blocks.query_starts, blocks.query_lengths), device),
        _rows(ranges(blocks.key_starts, blocks.key_lengths), device),
    )


def _within_window(layout: Layout, window: int, ring_rank: int, device: torch.device) -> Schedule:
    """One step, in which each query meets all its keys in one block."""
    blocks, calls, halo = window_blocks(layout, window, ring_rank), [], None
    if len(blocks.keys):
        spans = Spans(True, tuple(blocks.query_lengths.tolist()), tuple(blocks.key_lengths.tolist()), window)
        parts = spans.split(len(blocks.keys), MOST_KEY_COPIES * int(blocks.query_lengths.sum()))
        calls = [Call(part, queries, _rows(blocks.keys[keys], device)) for part, queries, keys in parts]
    if blocks.has_halo:
        sent = indices_on(device, np.concatenate(blocks.sent))
        halo = Halo(sent, [len(rows) for rows in blocks.sent], blocks.received)
    return Schedule([calls], False, blocks.has_halo or len(blocks.keys) > blocks.query_lengths.sum(), halo)


def _rows(rows: Ints, device: torch.device) -> Rows:
    if (np.diff(rows) == 1).all():
        return slice(int(rows[0]), int(rows[-1]) + 1)  # a view, not a copy
    return indices_on(device, rows)


def rows_of(tensor: Tensor, rows: Rows) -> Tensor:
    """tensor[rows]. index_select copies whole rows, where indexing finds each element by itself."""
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)


class Total:
    """A tensor that kernel calls fill by rows. A first part with all the rows becomes it, without a copy."""

    def __init__(self, like: Tensor, in_fp32: bool, blank: float = 0.0) -> None:
        self._like, self._dtype, self._blank = like, torch.float32 if in_fp32 else like.dtype, blank
        self._tensor: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self._like.new_full(self._like.shape, self._blank, dtype=self._dtype)
        return self._tensor

    def put(self, rows: Rows, part: Tensor) -> None:
        if self._tensor is None and isinstance(rows, slice) and len(part) == len(self._like):
            self._tensor = part.to(self._dtype)
        elif not isinstance(rows, slice):
            self.tensor[rows] = part.to(self._dtype)
        elif not self.tensor[rows].is_set_to(part):  # a merge may have worked in place
            self.tensor[rows] = part

    @staticmethod
    def add_each(totals: Sequence["Total"], their_rows: Sequence[Rows], parts: Sequence[Tensor]) -> None:
        """One kernel adds to all those whose rows are a slice."""
        views, added = [], []
        for total, rows, part in zip(totals, their_rows, parts, strict=True):
            if not isinstance(rows, slice):
                total.tensor.index_add_(0, rows, part.to(total._dtype))
            elif total._tensor is None:
                total.put(rows, part)
            else:
                views.append(total._tensor[rows])
                added.append(part)
        if views:
            torch._foreach_add_(views, added)
