"""Ulysses: ranks trade their share of the rows for a share of the heads, for any head count."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class AllToAll(torch.autograd.Function):
    """Slice i of the first dimension goes to rank i. The exchange is its own transpose."""

    @staticmethod
    def forward(ctx: Any, outgoing: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        incoming = outgoing.new_empty(outgoing.shape)
        dist.all_to_all_single(incoming, outgoing.contiguous(), group=group)
        return incoming

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return AllToAll.apply(grad, ctx.group), None


def _resize_heads(rows: Tensor, repeats: int, heads: int) -> Tensor:
    if repeats > 1:
        rows = rows.unsqueeze(2).expand(-1, -1, repeats, -1).flatten(1, 2)
    return _pad_heads(rows, heads)


def _pad_heads(rows: Tensor, heads: int) -> Tensor:
    missing = heads - rows.shape[-2]
    return torch.nn.functional.pad(rows, (0, 0, 0, missing)) if missing else rows


def ulysses(
    attend: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    group: dist.ProcessGroup,
) -> Tensor:
    """Run `attend` on all of the group's rows for this rank's heads. Tensors are [rows, heads, dim].

    `sinks` are [heads]. A rank uses those of its own heads, and the sum of gradients over CP does the rest.
    """
    size, heads, kv_heads = group.size(), query.shape[1], key.shape[1]
    if size == 1:
        return attend(query, key, value, sinks)
    local_heads = -(-heads // size)
    sets, heads_per_kv = 1, heads // kv_heads
    if size % kv_heads == 0:  # each KV head's queries are padded apart, so that a rank needs one KV head
        sets, heads_per_kv = kv_heads, local_heads * size // kv_heads
        query = _pad_heads(query.unflatten(1, (sets, -1)), heads_per_kv).flatten(1, 2)
    if sinks is not None:
        padded = _pad_heads(sinks.view(sets, -1, 1), local_heads * size // sets)
        sinks = padded.view(size, local_heads)[group.rank()]
    # Repeat each KV head just enough that no rank's query heads start in the middle of a copy's.
    heads_per_copy = math.gcd(heads_per_kv, local_heads)
    repeats, local_kv = heads_per_kv // heads_per_copy, local_heads // heads_per_copy

    counts = [local_heads, local_kv, local_kv]
    by_rank = [
        _resize_heads(rows, times, count * size).unflatten(1, (size, count)).transpose(0, 1)
        for rows, times, count in zip((query, key, value), (1, repeats, repeats), counts, strict=True)
    ]
    gathered = AllToAll.apply(torch.cat(by_rank, dim=2), group).flatten(0, 1)
    query, key, value = gathered.split(counts, dim=1)
    output = attend(query, key, value, sinks)
    returned: Tensor = AllToAll.apply(output.unflatten(0, (size, -1)), group)
    by_set = returned.transpose(0, 1).flatten(1, 2).unflatten(1, (sets, -1))
    return by_set[:, :, : heads // sets].flatten(1, 2)
