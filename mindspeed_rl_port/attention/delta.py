"""A gated delta net over a token layout: packing, the forest, and the exchange of heads. Free of any device.

The kernel sees whole segments, depth by depth. Each follows a copy of the few tokens that come before it in
its own sequence, or zeros: its *tail*. So one plain convolution serves all segments, however short their
parents are. The rule passes over a tail with no decay and no strength, which leaves the state as it is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from mindspeed_rl_port.attention.ulysses import AllToAll
from mindspeed_rl_port.devices.delta_kernel import DeltaKernel
from mindspeed_rl_port.devices.delta_rule import Segments
from mindspeed_rl_port.devices.kernel import indices_on
from mindspeed_rl_port.families.delta import DeltaSizes
from mindspeed_rl_port.packing.layout import NONE, Layout, ranges
from mindspeed_rl_port.packing.sample import Ints


class Level(NamedTuple):
    """The segments of one depth."""

    segments: Segments
    parents: Tensor | None  # [segment] among those of the level above


@dataclass(frozen=True, eq=False)
class DeltaOrder:
    """From the rows of all context-parallel ranks, end to end, to the kernel's rows and back."""

    sources: Tensor  # [kernel row] a row, or the number of rows for zeros
    is_token: Tensor  # [kernel row, 1] false in a tail
    places: Tensor  # [row] its kernel row. Padding takes the first, whose output is zero
    levels: list[Level]


def delta_order(layout: Layout, sizes: DeltaSizes, place: torch.device) -> DeltaOrder:
    """`sizes` are those of a rank's heads after the exchange."""
    # A filler has no segment, but must still go through the kernel for the other ranks' sake.
    lengths, parents = np.append(layout.lengths, 0), np.append(layout.parents, NONE)
    count, tail = max(len(layout.lengths), 1), max(sizes.conv_width - 1, 1)
    tokens, depths = _with_tails(lengths[:count], parents[:count], tail)
    by_depth = [np.flatnonzero(depths == depth) for depth in range(depths.max() + 1)]
    order = np.concatenate(by_depth)
    plain = np.concatenate([tokens[segment] for segment in order])
    is_token = ranges(np.zeros_like(order), lengths[order] + tail) >= tail

    held = np.concatenate([layout.sources(rank) for rank in range(layout.ring_size * layout.ulysses_size)])
    # In both, NONE picks the last entry.
    rows, kernel_rows = np.zeros((2, lengths.sum() + 1), np.int64)
    rows[held], kernel_rows[plain[is_token]] = np.arange(len(held)), np.flatnonzero(is_token)
    rows[NONE] = len(held)
    levels = [
        Level(
            Segments(tuple((lengths[here] + tail).tolist()), sizes.value_heads, place),
            indices_on(place, np.searchsorted(by_depth[depth - 1], parents[here])) if depth else None,
        )
        for depth, here in enumerate(by_depth)
    ]
    indices = rows[plain], is_token[:, None], kernel_rows[held]
    sources, marks, places = (indices_on(place, each) for each in indices)
    return DeltaOrder(sources, marks, places, levels)


def _with_tails(lengths: Ints, parents: Ints, tail: int) -> tuple[list[Ints], Ints]:
    """Each segment's tail and tokens, as indices in the plain stream or NONE, and its depth."""
    tokens: list[Ints] = []
    depths = np.zeros_like(parents)
    for segment, (end, parent) in enumerate(zip(np.cumsum(lengths), parents, strict=True)):
        before = np.full(tail, NONE) if parent == NONE else tokens[parent][-tail:]
        tokens.append(np.concatenate([before, np.arange(end - lengths[segment], end)]))
        depths[segment] = 0 if parent == NONE else depths[parent] + 1
    return tokens, depths


def through_forest(kernel: DeltaKernel, levels: list[Level], *inputs: Tensor) -> Tensor:
    """One call of the rule for each depth. A child starts from its parent's final state."""
    sizes = [sum(level.segments.lengths) for level in levels]
    outputs, states = [], torch.empty(0)
    for (segments, parents), *own in zip(levels, *(x.split(sizes) for x in inputs), strict=True):
        output, states = kernel.rule(
            *own, None if parents is None else states.index_select(0, parents), segments
        )
        outputs.append(output)
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def by_rank(heads: Tensor, sizes: DeltaSizes, ranks: int, are_keys: bool = False) -> Tensor:
    """[rows, heads, dim] as [rank, rows, that rank's heads * dim]. Heads that are added hold zeros."""
    own = sizes.share(ranks)
    repeats = sizes.value_heads // sizes.key_heads * own.key_heads // own.value_heads
    if are_keys and repeats > 1:
        heads = heads.unsqueeze(2).expand(-1, -1, repeats, -1).flatten(1, 2)
    if missing := ranks * (own.key_heads if are_keys else own.value_heads) - heads.shape[1]:
        heads = nn.functional.pad(heads, (0, 0, 0, missing))
    return heads.unflatten(1, (ranks, -1)).flatten(2).transpose(0, 1)


def exchange(slices: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Slice i goes to rank i."""
    return AllToAll.apply(slices, group) if group.size() > 1 else slices
