"""The one kernel that a device supplies: variable-length block attention.

Shapes: query and output [query rows, heads, dim]; key and value [key rows, KV heads, dim];
lse (natural log-sum-exp of the scaled scores, fp32) [query rows, heads].
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

Gradients = tuple[Tensor, Tensor, Tensor]  # of query, key and value
Merge = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
WINDOW_TILE = 192  # queries. Each is computed against up to so many keys outside its window


@dataclass(frozen=True)
class Spans:
    """Block i is the next query_lengths[i] query rows against the next key_lengths[i] key rows.

    In a causal block the queries are the last of the keys' tokens. With a window, each sees that many keys,
    its own included, and up to window - 1 keys may come before the first query's.
    """

    causal: bool
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    window: int | None = None
    _offsets: list[Tensor] = field(default_factory=list, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Kernels die on an empty block, and disagree on a query that sees no key.
        assert len(self.query_lengths) == len(self.key_lengths)
        assert min(self.query_lengths + self.key_lengths) > 0
        if self.causal:
            pairs = zip(self.query_lengths, self.key_lengths, strict=True)
            assert all(0 <= keys - queries < (self.window or 1) for queries, keys in pairs)
        assert self.causal or not self.window

    def runs(self) -> Iterator[tuple[int, slice, slice]]:
        """Neighbouring blocks of one shape, as (count, their query rows, their key rows)."""
        query_start = key_start = 0
        for (queries, keys), alike in groupby(zip(self.query_lengths, self.key_lengths, strict=True)):
            count = len(list(alike))
            query_end, key_end = query_start + count * queries, key_start + count * keys
            yield count, slice(query_start, query_end), slice(key_start, key_end)
            query_start, key_start = query_end, key_end

    def tiles(self, size_for: Callable[[int], int]) -> Iterator[tuple[slice, slice]]:
        """Some query rows of one block, and the key rows that any of them sees.

        `size_for` bounds a tile's queries by the most keys that one of them sees.
        """
        query_start = key_start = 0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            reach = min(self.window or keys, keys)
            size, earlier = min(size_for(reach), WINDOW_TILE if self.window else queries), keys - queries
            for first in range(0, queries, size):
                end = min(first + size, queries)
                low, high = (max(earlier + first + 1 - reach, 0), earlier + end) if self.causal else (0, keys)
                yield slice(query_start + first, query_start + end), slice(key_start + low, key_start + high)
            query_start, key_start = query_start + queries, key_start + keys

    def split(self, most_blocks: int, most_rows: int) -> Iterator[tuple["Spans", slice, slice]]:
        """Neighbouring blocks within a kernel's limits, as (their spans, query rows, key rows)."""
        queries, keys = ([0, *accumulate(lengths)] for lengths in (self.query_lengths, self.key_lengths))
        first = 0
        while first < len(self.query_lengths):
            fitting = (bisect_right(ends, ends[first] + most_rows) - 1 for ends in (queries, keys))
            end = max(min(first + most_blocks, *fitting), first + 1)
            part = replace(
                self, query_lengths=self.query_lengths[first:end], key_lengths=self.key_lengths[first:end]
            )
            yield part, slice(queries[first], queries[end]), slice(keys[first], keys[end])
            first = end

    def offsets(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Where the query and the key blocks start and end, in int32. Copied once, for all layers."""
        if not self._offsets:
            for lengths in (self.query_lengths, self.key_lengths):
                on_host = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
                self._offsets.append(on_host.to(device, non_blocking=True))
        return self._offsets[0], self._offsets[1]


def indices_on(place: torch.device, indices: NDArray[Any]) -> Tensor:
    return torch.from_numpy(indices).to(place, non_blocking=True)


def visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """The mask of a causal block or tile."""
    earlier = keys - queries
    causal = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(earlier)
    return causal.triu_(earlier + 1 - window) if window else causal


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
        """These blocks' share of the gradients, given the merged output and lse, with any sinks in them."""


def plain_merge(
    output: Tensor, lse: Tensor, block_output: Tensor, block_lse: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention over the keys of both, in the dtypes of `output` and `lse`."""
    merged = torch.logaddexp(lse, block_lse)
    share = (block_lse - merged).exp().unsqueeze(-1)
    return torch.lerp(output.float(), block_output.float(), share).to(output.dtype), merged
