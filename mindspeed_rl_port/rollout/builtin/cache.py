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
from torch.nn.functional import pad

from mindspeed_rl_port.rollout.builtin.prefill import attend_from_last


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
    """A slot's prompt, and the tokens of a row's answer that follow it. Earlier turns count as answer."""

    slot: int
    prompt_length: int
    row: int = 0
    answer_length: int = 0

    @property
    def length(self) -> int:
        return self.prompt_length + self.answer_length


class Reach(NamedTuple):
    """The positions that a decoding step reads in one kind of layer."""

    prompt: slice
    answer: slice
    mask: Tensor  # [r * k, 1, those of both] -inf past the end of a row's, and before its window


class Grid(NamedTuple):
    """The rows of one decoding step among the [g * k * n] places where they meet their prompts."""

    size: CacheSize  # the part of the cache that they reach
    newest: Tensor  # [r * k] where the step writes, among the answers' [r * k * position]
    places: Tensor  # [r * k]
    holders: Tensor  # [g * k * n] the inverse. A place with no row borrows one, and is never read
    reaches: dict[int | None, Reach]  # by window


def _reach(
    spans: Sequence[Span], window: int | None, prompt_end: Tensor, answer_end: Tensor, kv_heads: int
) -> Reach:
    """The ends are [r, 1]."""
    prompt = slice(0, max(span.prompt_length for span in spans))
    answer = slice(0, max(span.answer_length for span in spans))
    if window:  # at least one position of the prompts is read, since an empty tensor has no shape to go by
        firsts = (span.length - window for span in spans if span.answer_length < window)
        prompt = slice(max(min(firsts, default=prompt.stop - 1), 0), prompt.stop)
        answer = slice(max(min(span.answer_length for span in spans) - window, 0), answer.stop)
    in_prompt, in_answer = (torch.arange(s.start, s.stop, device=prompt_end.device) for s in (prompt, answer))
    hidden = torch.cat([in_prompt >= prompt_end, in_answer >= answer_end], dim=1)
    if window:
        first = answer_end - window
        hidden |= torch.cat([in_prompt < prompt_end + first, in_answer < first], dim=1)
    return Reach(
        prompt, answer, torch.where(hidden, -torch.inf, 0).repeat_interleave(kv_heads, dim=0)[:, None]
    )


class GroupCache:
    """Past a prompt's or an answer's end it holds zeros or older tokens, which a step's mask hides."""

    def __init__(self, dtype: torch.dtype, window: int | None = None) -> None:
        self._dtype, self._window, self.size = dtype, window, CacheSize()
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
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        spans: Sequence[Span],
        lengths: Sequence[int],
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Inputs are [1, heads, tokens, dim], with so many last tokens of each span. The others are here."""
        inputs = [x.to(self._dtype) for x in (query, key, value)]
        if layer not in self._layers:
            blanks = [x.new_zeros(1, x.shape[1], 1, x.shape[3]) for x in inputs[1:] * 2]
            self._layers[layer] = self._sized(blanks)
        outputs = []
        for span, queries, *pair in zip(spans, *(x.split(list(lengths), 2) for x in inputs), strict=True):
            length, stored = queries.shape[2], [self._stored(layer, kind, span) for kind in (0, 1)]
            for parts, new in zip(stored, pair, strict=True):
                parts[-1][:, -length:].copy_(new[0])
            if length < span.length:
                pair = [torch.cat(parts, dim=1)[None] for parts in stored]
            outputs.append(attend_from_last(queries, pair[0], pair[1], scale, window, sinks))
        return torch.cat(outputs, dim=2).transpose(1, 2).to(query.dtype)

    def read(self, span: Span, start: int) -> list[Tensor]:
        """A copy of the span's keys and of its values from a position on, each [layer, k, position, dim]."""
        by_kind = ([self._stored(layer, kind, span, start) for layer in self._layers] for kind in (0, 1))
        return [torch.stack([torch.cat(parts, dim=1) for parts in layers]) for layers in by_kind if layers]

    def write(self, span: Span, tensors: Sequence[Tensor]) -> None:
        """Takes what `read` gives, as the start of the span's answer, or of its prompt if it has none."""
        for kind, stacked in enumerate(tensors):
            for layer, new in zip(self._layers, stacked, strict=True):
                self._stored(layer, kind, span)[-1][:, : new.shape[1]].copy_(new)

    def _stored(self, layer: int, kind: int, span: Span, start: int = 0) -> list[Tensor]:
        """Views [k, position, dim] of the keys (0) or values (1) of a span's prompt, and of any answer."""
        prompts, answers = self._layers[layer][kind::2]
        views = [prompts[span.slot, :, start : span.prompt_length]]
        if span.answer_length:
            views.append(answers[span.row, :, max(start - span.prompt_length, 0) : span.answer_length])
        return views

    def grid(self, spans: Sequence[Span]) -> Grid | None:
        """Takes a span for each of the first rows, which ends in the token that it is about to write."""
        if not self._layers:  # all of the model's are delta nets
            return None
        slots, prompt_lengths, rows, answer_lengths = zip(*spans, strict=True)
        size = CacheSize(max(slots) + 1, max(prompt_lengths), len(rows), max(answer_lengths))
        counters: dict[int, Iterator[int]] = defaultdict(count)
        members = [next(counters[slot]) for slot in slots]
        keys = next(iter(self._layers.values()))[0]
        kv_heads, width, arange = keys.shape[1], max(members) + 1, partial(torch.arange, device=keys.device)
        columns = torch.tensor([slots, members, prompt_lengths, answer_lengths], device=keys.device)
        slot, member, prompt_end, answer_end = columns.unsqueeze(2)
        places = ((slot * kv_heads + arange(kv_heads)) * width + member).flatten()
        holders = places.new_zeros(size.slots * kv_heads * width)
        holders[places] = arange(len(places))
        reaches = {w: _reach(spans, w, prompt_end, answer_end, kv_heads) for w in {None, self._window}}
        newest = arange(len(places)).view(-1, kv_heads) * self.size.answer_length + answer_end - 1
        return Grid(size, newest.flatten(), places, holders, reaches)

    def decode(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        grid: Grid | None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Inputs are [r, heads, 1, dim]."""
        assert grid
        (rows, kv_heads, _, dim), reach = key.shape, grid.reaches[window]
        prompts, answers = self._layers[layer][:2], self._layers[layer][2:]
        for stored, new in zip(answers, (key, value), strict=True):
            stored.flatten(0, 2).index_copy_(0, grid.newest, new.flatten(0, 2).to(self._dtype))
        prompt_keys, prompt_values = (x[: grid.size.slots, :, reach.prompt].flatten(0, 1) for x in prompts)
        own_keys, own_values = (x[:rows, :, reach.answer].flatten(0, 1) for x in answers)

        def by_prompt(per_row: Tensor) -> Tensor:  # [r * k, q, a] as [g * k, n * q, a]
            return per_row.index_select(0, grid.holders).view(len(prompt_keys), -1, per_row.shape[2])

        def by_row(per_prompt: Tensor) -> Tensor:
            return per_prompt.view(len(grid.holders), -1, per_prompt.shape[2]).index_select(0, grid.places)

        # Biases on Q and K can give scores in the thousands, whose differences bf16 would round away.
        queries = query.reshape(rows * kv_heads, -1, dim).float()
        own_scores = own_keys.float().bmm(queries.mT).mT  # this way round, a CPU does not rearrange the keys
        scores = torch.cat([by_row(by_prompt(queries).bmm(prompt_keys.float().mT)), own_scores], dim=2)
        scores, end = reach.mask.add(scores, alpha=scale), prompt_keys.shape[1]
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(kv_heads, -1, 1).repeat(rows, 1, 1)], dim=2)
        weights = scores.softmax(2)[..., : reach.mask.shape[2]].to(self._dtype)
        output = by_row(by_prompt(weights[..., :end]).bmm(prompt_values))
        return output.baddbmm_(weights[..., end:], own_values).view(rows, 1, -1).to(query.dtype)

    def move(self, sources: Tensor, targets: Tensor, length: int) -> None:
        """The first `length` tokens of some rows' answers go to other rows."""
        for tensors in self._layers.values():
            for stored in tensors[2:]:
                stored[targets, :, :length] = stored[sources, :, :length]
