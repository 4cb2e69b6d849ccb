"""A KV cache that holds each prompt once, in a slot, however many rows continue it.

Shapes: g slots, n the most rows of a slot, r rows, k KV heads, q query heads per KV head.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention


class CacheSize(NamedTuple):
    slots: int = 0
    prompt_length: int = 0
    rows: int = 0
    answer_length: int = 0

    @property
    def tokens(self) -> int:
        return self.slots * self.prompt_length + self.rows * self.answer_length

    def covering(self, *others: "CacheSize") -> "CacheSize":
        return CacheSize(*map(max, zip(self, *others, strict=True)))


class Span(NamedTuple):
    """A slot's prompt, and the tokens of a row's answer that follow it."""

    slot: int
    prompt_length: int
    row: int = 0
    answer_length: int = 0


class Grid(NamedTuple):
    """The rows of one decoding step among the [g * k * n] places where they meet their prompts."""

    size: CacheSize  # the part of the cache that they reach
    newest: Tensor  # [r * k] where the step writes, among the answers' [r * k * position]
    places: Tensor  # [r * k]
    holders: Tensor  # [g * k * n] the inverse. A place with no row borrows one, and is never read
    mask: Tensor  # [r * k, 1, position] -inf past the end of a row's prompt, and of its answer


class GroupCache:
    """Past a prompt's or an answer's end it holds zeros or older tokens, which a step's mask hides."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self.size = dtype, CacheSize()
        # By layer: prompts' keys and values [g, k, position, dim], then answers' [r, k, position, dim].
        self._layers: dict[int, list[Tensor]] = {}

    def resize(self, size: CacheSize) -> None:
        """What lies within both sizes is kept."""
        if size != self.size:
            self.size = size
            for layer, tensors in self._layers.items():
                self._layers[layer] = self._sized(tensors)

    def _sized(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        sized = []
        for x, (places, length) in zip(tensors, [self.size[:2]] * 2 + [self.size[2:]] * 2, strict=True):
            growth = (0, 0, 0, length - x.shape[2], 0, 0, 0, places - len(x))  # cuts where it is negative
            sized.append(pad(x, growth).contiguous() if any(growth) else x)
        return sized

    def prefill(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, spans: Sequence[Span]
    ) -> Tensor:
        """Inputs are [1, heads, tokens, dim], with each span's answer, or its prompt if it has none."""
        inputs = [x.to(self._dtype) for x in (query, key, value)]
        if layer not in self._layers:
            blanks = [x.new_zeros(1, x.shape[1], 1, x.shape[3]) for x in inputs[1:] * 2]
            self._layers[layer] = self._sized(blanks)
        lengths = [span.answer_length or span.prompt_length for span in spans]
        attention = partial(scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True)
        outputs = []
        for span, queries, *pair in zip(spans, *(x.split(lengths, 2) for x in inputs), strict=True):
            prompt = [x[span.slot, None, :, : span.prompt_length] for x in self._layers[layer][:2]]
            answer = [x[span.row, None, :, : span.answer_length] for x in self._layers[layer][2:]]
            for stored, new in zip(answer if span.answer_length else prompt, pair, strict=True):
                stored.copy_(new)
            length = queries.shape[2]
            if span.answer_length:
                # Blank queries stand for the prompt, since a mask would rule out the fast kernels.
                queries = pad(queries, (0, 0, span.prompt_length, 0))
                pair = [torch.cat(parts, dim=2) for parts in zip(prompt, pair, strict=True)]
            outputs.append(attention(queries, *pair)[:, :, -length:])
        return torch.cat(outputs, dim=2).transpose(1, 2).to(query.dtype)

    def grid(self, spans: Sequence[Span]) -> Grid:
        """Takes a span for each of the first rows, which ends in the token that it is about to write."""
        slots, prompt_lengths, rows, answer_lengths = zip(*spans, strict=True)
        size = CacheSize(max(slots) + 1, max(prompt_lengths), len(rows), max(answer_lengths))
        counters: dict[int, Iterator[int]] = defaultdict(count)
        members = [next(counters[slot]) for slot in slots]
        keys = self._layers[0][0]
        kv_heads, width, arange = keys.shape[1], max(members) + 1, partial(torch.arange, device=keys.device)
        columns = torch.tensor([slots, members, prompt_lengths, answer_lengths], device=keys.device)
        slot, member, prompt_end, answer_end = columns.unsqueeze(2)
        places = ((slot * kv_heads + arange(kv_heads)) * width + member).flatten()
        holders = places.new_zeros(size.slots * kv_heads * width)
        holders[places] = arange(len(places))
        past_end = [arange(size.prompt_length) >= prompt_end, arange(size.answer_length) >= answer_end]
        mask = torch.where(torch.cat(past_end, dim=1), -torch.inf, 0).repeat_interleave(kv_heads, dim=0)
        newest = arange(len(places)).view(-1, kv_heads) * self.size.answer_length + answer_end - 1
        return Grid(size, newest.flatten(), places, holders, mask[:, None])

    def decode(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, grid: Grid
    ) -> Tensor:
        """Inputs are [r, heads, 1, dim]."""
        (rows, kv_heads, _, dim), end = key.shape, grid.size.prompt_length
        prompts, answers = self._layers[layer][:2], self._layers[layer][2:]
        for stored, new in zip(answers, (key, value), strict=True):
            stored.flatten(0, 2).index_copy_(0, grid.newest, new.flatten(0, 2).to(self._dtype))
        prompt_keys, prompt_values = (x[: grid.size.slots, :, :end].flatten(0, 1) for x in prompts)
        own_keys, own_values = (x[:rows, :, : grid.size.answer_length].flatten(0, 1) for x in answers)

        def by_prompt(per_row: Tensor) -> Tensor:  # [r * k, q, a] as [g * k, n * q, a]
            return per_row.index_select(0, grid.holders).view(len(prompt_keys), -1, per_row.shape[2])

        def by_row(per_prompt: Tensor) -> Tensor:
            return per_prompt.view(len(grid.holders), -1, per_prompt.shape[2]).index_select(0, grid.places)

        queries = query.reshape(rows * kv_heads, -1, dim).to(self._dtype)
        scores = torch.cat([by_row(by_prompt(queries).bmm(prompt_keys.mT)), queries.bmm(own_keys.mT)], dim=2)
        weights = grid.mask.add(scores.float(), alpha=scale).softmax(2).to(self._dtype)
        output = by_row(by_prompt(weights[..., :end]).bmm(prompt_values))
        return output.baddbmm_(weights[..., end:], own_values).view(rows, 1, -1).to(query.dtype)

    def move(self, sources: Tensor, targets: Tensor, length: int) -> None:
        """The first `length` tokens of some rows' answers go to other rows."""
        for tensors in self._layers.values():
            for stored in tensors[2:]:
                stored[targets, :, :length] = stored[sources, :, :length]
