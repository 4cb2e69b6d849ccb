"""A KV cache that holds each prompt once, however many samples continue it.

Shapes: g prompts, n the most samples of a prompt, r live rows, k KV heads, q query heads per KV head.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class _Grid(NamedTuple):
    """The live rows among the [g * k * n] places where they meet their prompts. All layers use it."""

    places: Tensor  # [r * k]
    holders: Tensor  # [g * k * n] the inverse. A place with no live row borrows one, and is never read
    mask: Tensor  # [g * k, 1, position] -inf past a prompt's end


class GroupCache:
    def __init__(
        self,
        prompt_lengths: Sequence[int],
        samples: Sequence[int],
        max_new: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._lengths, self._width, self._max_new, self._dtype = prompt_lengths, max(samples), max_new, dtype
        places = torch.arange(max(prompt_lengths), device=device)
        self._past_end = places >= torch.tensor(prompt_lengths, device=device)[:, None]  # [g, position]
        self.group = torch.repeat_interleave(torch.tensor(samples)).to(device)  # [r]
        self._member = torch.cat([torch.arange(count) for count in samples]).to(device)  # [r]
        self._prompts: dict[int, list[Tensor]] = {}  # by layer: keys and values [g, k, position, dim]
        self._answers: dict[int, list[Tensor]] = {}  # by layer: keys and values [r, k, position, dim]
        self._grid: _Grid | None = None
        self.written = 0  # answer positions in the cache

    def prefill(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, groups: range
    ) -> Tensor:
        """Inputs are [1, heads, tokens, dim]: the prompts of `groups`, end to end."""
        inputs = [x.to(self._dtype) for x in (query, key, value)]
        if layer not in self._prompts:
            count, longest = self._past_end.shape
            self._prompts[layer] = [x.new_zeros(count, x.shape[1], longest, x.shape[3]) for x in inputs[1:]]
            self._answers[layer] = [
                x.new_empty(len(self.group), x.shape[1], self._max_new, x.shape[3]) for x in inputs[1:]
            ]
        lengths = [self._lengths[group] for group in groups]
        attention = partial(scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True)
        outputs = []
        for group, queries, *pair in zip(groups, *(x.split(lengths, 2) for x in inputs), strict=True):
            for stored, new in zip(self._prompts[layer], pair, strict=True):
                stored[group, :, : new.shape[2]] = new[0]
            outputs.append(attention(queries, *pair))
        return torch.cat(outputs, dim=2).transpose(1, 2).to(query.dtype)

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Inputs are [r, heads, 1, dim]."""
        (rows, kv_heads, _, dim), end = key.shape, self.written + 1
        self._grid = grid = self._grid or self._make_grid(kv_heads)
        keys, values = self._answers[layer]
        keys[:rows, :, end - 1 : end], values[:rows, :, end - 1 : end] = key, value
        own_keys, own_values = keys[:rows, :, :end].flatten(0, 1), values[:rows, :, :end].flatten(0, 1)
        prompt_keys, prompt_values = (stored.flatten(0, 1) for stored in self._prompts[layer])

        def by_prompt(per_row: Tensor) -> Tensor:  # [r * k, q, a] as [g * k, n * q, a]
            return per_row.index_select(0, grid.holders).view(len(prompt_keys), -1, per_row.shape[2])

        def by_row(per_prompt: Tensor) -> Tensor:
            return per_prompt.view(len(grid.holders), -1, per_prompt.shape[2]).index_select(0, grid.places)

        queries = query.reshape(rows * kv_heads, -1, dim).to(self._dtype)
        on_prompt = by_row(grid.mask.baddbmm(by_prompt(queries), prompt_keys.mT))
        scores = torch.cat([on_prompt, queries.bmm(own_keys.mT)], dim=2).float().mul_(scale)
        weights = scores.softmax(2).to(self._dtype)
        output = by_row(by_prompt(weights[..., :-end]).bmm(prompt_values))
        return output.baddbmm_(weights[..., -end:], own_values).view(rows, 1, -1).to(query.dtype)

    def _make_grid(self, kv_heads: int) -> _Grid:
        device = self.group.device
        heads = self.group[:, None] * kv_heads + torch.arange(kv_heads, device=device)
        places = (heads * self._width + self._member[:, None]).flatten()
        holders = places.new_zeros(len(self._past_end) * kv_heads * self._width)
        holders[places] = torch.arange(len(places), device=device)
        mask = torch.where(self._past_end, -torch.inf, 0).to(self._dtype)
        return _Grid(places, holders, mask.repeat_interleave(kv_heads, dim=0).unsqueeze(1))

    def drop(self, finished: Tensor) -> Tensor:
        """Move the last live rows into the finished rows' places. Returns each remaining row's old index."""
        order = torch.arange(len(finished) - int(finished.sum()), device=finished.device)
        holes = finished[: len(order)].nonzero()[:, 0]
        order[holes] = movers = (~finished[len(order) :]).nonzero()[:, 0] + len(order)
        for pair in self._answers.values():
            for stored in pair:
                stored[holes, :, : self.written] = stored[movers, :, : self.written]
        self.group, self._member, self._grid = self.group[order], self._member[order], None
        return order
