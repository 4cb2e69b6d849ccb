"""The one kernel that a device supplies: variable-length block attention.

Shapes: query and output [query rows, heads, dim]; key and value [key rows, KV heads, dim];
lse (natural log-sum-exp of the scaled scores, fp32) [query rows, heads].
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Gradients = tuple[Tensor, Tensor, Tensor]  # of query, key and value


@dataclass(frozen=True)
class Spans:
    """Block i is the next query_lengths[i] query rows against the next key_lengths[i] key rows."""

    causal: bool
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    _offsets: list[Tensor] = field(default_factory=list, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Kernels die on an empty block, and disagree on how to align an uneven causal one.
        assert len(self.query_lengths) == len(self.key_lengths)
        assert min(self.query_lengths + self.key_lengths) > 0
        assert not self.causal or self.query_lengths == self.key_lengths

    def runs(self) -> Iterator[tuple[int, slice, slice]]:
        """Neighbouring blocks of one shape, as (count, their query rows, their key rows)."""
        query_start = key_start = 0
        for (queries, keys), alike in groupby(zip(self.query_lengths, self.key_lengths, strict=True)):
            count = len(list(alike))
            query_end, key_end = query_start + count * queries, key_start + count * keys
            yield count, slice(query_start, query_end), slice(key_start, key_end)
            query_start, key_start = query_end, key_end

    def split(self, most_blocks: int, most_rows: int) -> Iterator[tuple["Spans", slice, slice]]:
        """Neighbouring blocks within a kernel's limits, as (their spans, query rows, key rows)."""
        queries, keys = ([0, *accumulate(lengths)] for lengths in (self.query_lengths, self.key_lengths))
        first = 0
        while first < len(self.query_lengths):
            fitting = (bisect_right(ends, ends[first] + most_rows) - 1 for ends in (queries, keys))
            end = max(min(first + most_blocks, *fitting), first + 1)
            part = Spans(self.causal, self.query_lengths[first:end], self.key_lengths[first:end])
            yield part, slice(queries[first], queries[end]), slice(keys[first], keys[end])
            first = end

    def offsets(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Where the query and the key blocks start and end, in int32. Copied once, for all layers."""
        if not self._offsets:
            for lengths in (self.query_lengths, self.key_lengths):
                on_host = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
                self._offsets.append(on_host.to(device, non_blocking=True))
        return self._offsets[0], self._offsets[1]


class KernelInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    spans: Spans
    scale: float


def check_inputs(blocks: KernelInputs) -> None:
    """Kernels read out of bounds, or give wrong numbers, where they should raise. So check on the host."""
    query, key, value, spans, _ = blocks
    assert len(query) == sum(spans.query_lengths) and len(key) == sum(spans.key_lengths)
    assert max(len(query), len(key)) <= torch.iinfo(torch.int32).max
    assert key.shape == value.shape and query.shape[2] == key.shape[2] and query.shape[1] % key.shape[1] == 0
    assert query.dtype == key.dtype == value.dtype
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1


class Kernel(Protocol):
    def forward(self, blocks: KernelInputs) -> tuple[Tensor, Tensor]:
        """The output and lse of these blocks alone."""

    def backward(self, blocks: KernelInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        """These blocks' share of the gradients, given the merged output and lse."""
