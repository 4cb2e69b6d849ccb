"""A KV cache that holds each prompt once, however many samples continue it.

Shapes: g prompts, n the most samples of a prompt, r live rows, k KV heads, q query heads per KV head.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


class GroupCache:
    def __init__(
        self, prompt_lengths: Sequence[int], samples: Sequence[int], max_new: int, device: torch.device
    ) -> None:
        self._lengths, self._width, self._max_new = prompt_lengths, max(samples), max_new
        places = torch.arange(max(prompt_lengths), device=device)
        self._past_end = places >= torch.tensor(prompt_lengths, device=device)[:, None]  # [g, position]
        self.group = torch.repeat_interleave(torch.tensor(samples)).to(device)  # [r]
        self._member = torch.cat([torch.arange(count) for count in samples]).to(device)  # [r]
        self._prompts: dict[int, list[Tensor]] = {}  # by layer: keys and values [g, k, position, dim]
        self._answers: dict[int, list[Tensor]] = {}  # by layer: keys and values [r, k, position, dim]
        self.written = 0  # answer positions in the cache

    def prefill(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, groups: range
    ) -> Tensor:
        """Inputs are [1, heads, tokens, dim]: the prompts of `groups`, end to end."""
        if layer not in self._prompts:
            count, longest = self._past_end.shape
            self._prompts[layer] = [x.new_zeros(count, x.shape[1], longest, x.shape[3]) for x in (key, value)]
            self._answers[layer] = [
                x.new_empty(len(self.group), x.shape[1], self._max_new, x.shape[3]) for x in (key, value)
            ]
        lengths = [self._lengths[group] for group in groups]
        attention = partial(scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=True)
        outputs = []
        for group, queries, *pair in zip(
            groups, *(x.split(lengths, 2) for x in (query, key, value)), strict=True
        ):
            for stored, new in zip(self._prompts[layer], pair, strict=True):
                stored[group, :, : new.shape[2]] = new[0]
            outputs.append(attention(queries, *pair))
        return torch.cat(outputs, dim=2).transpose(1, 2)

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Inputs are [r, heads, 1, dim]."""
        rows, end = len(query), self.written + 1
        own_keys, own_values = (stored[:rows, :, :end] for stored in self._answers[layer])
        own_keys[:, :, -1], own_values[:, :, -1] = key[:, :, 0], value[:, :, 0]
        prompt_keys, prompt_values = self._prompts[layer]

        query = query[:, :, 0].unflatten(1, (key.shape[1], -1))  # [r, k, q, dim]
        on_prompt = self._times_prompt(query, prompt_keys.mT).masked_fill_(
            self._past_end[self.group, None, None], -torch.inf
        )
        scores = torch.cat([on_prompt, query @ own_keys.mT], dim=3).float().mul_(scale)
        weights = scores.softmax(3).to(query.dtype)
        output = self._times_prompt(weights[..., :-end], prompt_values) + weights[..., -end:] @ own_values
        return output.flatten(1, 2).unsqueeze(1)

    def _times_prompt(self, rows: Tensor, per_prompt: Tensor) -> Tensor:
        """[r, k, q, a] times its own prompt's [g, k, a, b], reading each prompt once."""
        grid = rows.new_zeros(len(per_prompt), rows.shape[1], self._width, *rows.shape[2:])
        grid[self.group, :, self._member] = rows
        product = (grid.flatten(2, 3) @ per_prompt).unflatten(2, (self._width, -1))
        return product[self.group, :, self._member]

    def drop(self, finished: Tensor) -> Tensor:
        """Move the last live rows into the finished rows' places. Returns each remaining row's old index."""
        order = torch.arange(len(finished) - int(finished.sum()), device=finished.device)
        holes = finished[: len(order)].nonzero()[:, 0]
        order[holes] = movers = (~finished[len(order) :]).nonzero()[:, 0] + len(order)
        for pair in self._answers.values():
            for stored in pair:
                stored[holes, :, : self.written] = stored[movers, :, : self.written]
        self.group, self._member = self.group[order], self._member[order]
        return order


def cached_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    attend: Any,
    **unused: Any,
) -> tuple[Tensor, None]:
    """For transformers' attention interface. `attend` is a cache's prefill or decode."""
    return attend(module.layer_idx, query, key, value, scaling), None
