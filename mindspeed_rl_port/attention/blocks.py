"""A layout's blocks as kernel calls, and the merging of their results."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mindspeed_rl_port.devices.kernel import Spans
from mindspeed_rl_port.packing.layout import Blocks, Layout, ranges
from mindspeed_rl_port.packing.sample import Ints

Rows = slice | Tensor


@dataclass(frozen=True, eq=False)
class Call:
    """One kernel call. No row appears twice in it."""

    spans: Spans
    queries: Rows
    keys: Rows


def ring_steps(layout: Layout, ring_rank: int, device: torch.device) -> list[list[Call]]:
    """The calls of each ring step. At step s a rank holds the keys of the rank s places before it."""
    key_ranks = ((ring_rank - step) % layout.ring_size for step in range(layout.ring_size))
    return [[_call(blocks, device) for blocks in layout.blocks(ring_rank, rank)] for rank in key_ranks]


def _call(blocks: Blocks, device: torch.device) -> Call:
    return Call(
        Spans(blocks.causal, tuple(blocks.query_lengths.tolist()), tuple(blocks.key_lengths.tolist())),
        _rows(blocks.query_starts, blocks.query_lengths, device),
        _rows(blocks.key_starts, blocks.key_lengths, device),
    )


def _rows(starts: Ints, lengths: Ints, device: torch.device) -> Rows:
    first, end = int(starts[0]), int(starts[-1] + lengths[-1])
    if end - first == lengths.sum():
        return slice(first, end)  # a view, not a copy
    return torch.from_numpy(ranges(starts, lengths)).to(device)


def merge(output: Tensor, lse: Tensor, rows: Rows, block_output: Tensor, block_lse: Tensor) -> None:
    """Fold attention over more keys into the running fp32 output and log-sum-exp."""
    merged = torch.logaddexp(lse[rows], block_lse)
    output[rows] = torch.lerp(output[rows], block_output.float(), (block_lse - merged).exp().unsqueeze(-1))
    lse[rows] = merged


def accumulate(total: Tensor, rows: Rows, part: Tensor) -> None:
    if isinstance(rows, slice):
        total[rows].add_(part)
    else:
        total.index_add_(0, rows, part.float())
