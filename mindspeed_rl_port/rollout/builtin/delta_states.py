"""What the built-in sampler keeps of a delta net: a state and a convolution tail for each slot and each row.

A row starts from a copy of its slot's. Shapes: states [place, heads, key dim, value dim], in fp32, and
tails [place, taps - 1, channels].
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from mindspeed_rl_port.devices.delta_kernel import DeltaKernel, as_heads
from mindspeed_rl_port.devices.delta_rule import UNIT_EPSILON, Segments
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.packing.layout import ranges
from mindspeed_rl_port.packing.sample import Ints, common_length
from mindspeed_rl_port.rollout.builtin.cache import CacheSize, Span


class Held(NamedTuple):
    states: Tensor
    tails: Tensor


class Runs(NamedTuple):
    """The spans of one pass that fill slots, or those that fill rows."""

    in_rows: bool
    places: Tensor  # [span] its slot or row
    tokens: Tensor  # [token] its place in the pass
    among_tails: Tensor  # [token] its place where each span follows its tail
    first_tails: Tensor  # [span, taps - 1] among those
    last_tails: Tensor
    segments: Segments


class Pass(NamedTuple):
    runs: list[Runs]
    starting: Tensor  # [2, row] the rows that start from their slots, and those slots


class DeltaStates:
    """It holds nothing for a model without such layers."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self._sizes, self._device, self._kernel = shape.delta, device, DeltaKernel()
        self._layers: dict[int, list[Held]] = {}  # the slots', then the rows'
        if sizes := shape.delta:
            state = torch.zeros(0, sizes.value_heads, sizes.key_dim, sizes.value_dim, device=device)
            tail = torch.zeros(0, sizes.conv_width - 1, sizes.conv_channels, dtype=dtype, device=device)
            layers = (layer for layer, kind in enumerate(shape.kinds) if kind == "delta")
            self._layers = {layer: [Held(state, tail)] * 2 for layer in layers}

    def __bool__(self) -> bool:
        return bool(self._layers)

    def resize(self, size: CacheSize) -> None:
        for both in self._layers.values():
            for side, places in enumerate((size.slots, size.rows)):
                if more := places - len(both[side].states):  # cuts where it is negative
                    both[side] = Held(*(pad(x, (0, 0) * (x.ndim - 1) + (0, more)) for x in both[side]))

    def plan(self, spans: Sequence[Span], lengths: Sequence[int]) -> Pass | None:
        """For a prefill of so many last tokens of each span. Slots go first, since rows start from them."""
        if not self:
            return None
        counts, in_rows = np.array(lengths), np.array([span.answer_length > 0 for span in spans])
        firsts = np.cumsum(counts) - counts
        places = np.array([span.row if span.answer_length else span.slot for span in spans])
        sides = ((side, in_rows == side) for side in (False, True))
        runs = [self._runs(side, places[own], firsts[own], counts[own]) for side, own in sides if own.any()]
        return Pass(runs, self._starting(spans, lengths))

    def _runs(self, in_rows: bool, places: Ints, firsts: Ints, lengths: Ints) -> Runs:
        assert self._sizes
        tail = np.arange(self._sizes.conv_width - 1)
        starts = np.cumsum(lengths + len(tail)) - lengths - len(tail)
        first_tails = starts[:, None] + tail
        indices = places, ranges(firsts, lengths), ranges(starts + len(tail), lengths), first_tails
        on_device = (
            torch.as_tensor(x, device=self._device) for x in (*indices, first_tails + lengths[:, None])
        )
        segments = Segments(tuple(lengths.tolist()), self._sizes.value_heads, self._device)
        return Runs._make([in_rows, *on_device, segments])

    def _starting(self, spans: Sequence[Span], lengths: Sequence[int]) -> Tensor:
        pairs = [
            (s.row, s.slot) for s, length in zip(spans, lengths, strict=True) if s.answer_length == length
        ]
        return torch.tensor(pairs, dtype=torch.long, device=self._device).view(-1, 2).T

    def _start_rows(self, layer: int, starting: Tensor) -> None:
        if starting.numel():
            for of_slots, of_rows in zip(*self._layers[layer], strict=True):
                of_rows[starting[0]] = of_slots[starting[1]]

    def prefill(
        self,
        layer: int,
        channels: Tensor,
        taps: Tensor,
        log_decay: Tensor,
        strength: Tensor,
        plan: Pass | None,
    ) -> Tensor:
        """Inputs are [token, ...], and `taps` are the convolution's, [channels, taps]."""
        assert self._sizes and plan
        output = channels.new_empty(len(channels), self._sizes.value_heads, self._sizes.value_dim)
        for in_rows, places, tokens, among_tails, first_tails, last_tails, segments in plan.runs:
            states, tails = self._layers[layer][in_rows]
            joined = channels.new_zeros(len(tokens) + first_tails.numel(), channels.shape[1])
            joined[among_tails] = channels[tokens]
            if in_rows:
                self._start_rows(layer, plan.starting)
                joined[first_tails] = tails[places]
            tails[places] = joined[last_tails]
            heads = as_heads(self._kernel.convolution(joined, taps)[among_tails], self._sizes)
            output[tokens], states[places] = self._kernel.rule(
                *heads, log_decay[tokens], strength[tokens], states[places] if in_rows else None, segments
            )
        return output

    def plan_step(self, spans: Sequence[Span]) -> Tensor | None:
        return self._starting(spans, [1] * len(spans)) if self else None

    def decode(
        self,
        layer: int,
        channels: Tensor,
        taps: Tensor,
        log_decay: Tensor,
        strength: Tensor,
        plan: Tensor | None,
    ) -> Tensor:
        """One token for each of the first rows, whose states change in place."""
        assert self._sizes and plan is not None
        self._start_rows(layer, plan)
        states, tails = (x[: len(channels)] for x in self._layers[layer][1])
        window = torch.cat([tails, channels[:, None]], dim=1)
        tails.copy_(window[:, 1:])
        convolved = silu((window * taps.T.float()).sum(1)).to(channels.dtype)
        query, key, value = as_heads(convolved.float(), self._sizes)
        pair = torch.stack([query, key], dim=2)
        pair = pair * (pair.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()
        pair = pair.repeat_interleave(value.shape[1] // key.shape[1], dim=1).flatten(0, 1)
        query, key = pair.split(1, dim=1)  # [row * head, 1, key dim]
        states = states.mul_(log_decay.exp()[..., None, None]).flatten(0, 1)
        seen, expected = pair.bmm(states).split(1, dim=1)  # one reading of the states serves both
        written = (value.flatten(0, 1)[:, None] - expected) * strength.reshape(-1, 1, 1)
        states.addcmul_(key.mT, written)
        output = seen.addcmul((query * key).sum(2, keepdim=True), written) * key.shape[2] ** -0.5
        return output.view_as(value).to(channels.dtype)

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for _, of_rows in self._layers.values():
            for stored in of_rows:
                stored[targets] = stored[sources]

    def at(self, span: Span) -> list[Tensor]:
        """Views of all that it holds for the span's last token."""
        side, place = (1, span.row) if span.answer_length else (0, span.slot)
        return [stored[place] for both in self._layers.values() for stored in both[side]]


class LastStates:
    """Those after each episode's last turn. Unlike keys and values, they serve no shorter prefix."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._kept: OrderedDict[int, tuple[Ints, list[Tensor]]] = OrderedDict()  # the oldest comes first

    def keep(self, episode: int, ids: Ints, tensors: Sequence[Tensor]) -> None:
        self.drop(episode)
        if len(self._kept) == self._most:
            self._kept.popitem(last=False)
        self._kept[episode] = ids, [tensor.clone() for tensor in tensors]

    def known(self, episode: int, ids: Ints) -> int:
        """After how many of these ids the episode's states stand, or 0 if they lie elsewhere."""
        own = self._kept[episode][0] if episode in self._kept else ids[:0]
        return len(own) if common_length(own, ids) == len(own) else 0

    def copy_to(self, episode: int, targets: Sequence[Tensor]) -> None:
        for target, kept in zip(targets, self._kept[episode][1], strict=True):
            target.copy_(kept)

    def drop(self, episode: int) -> None:
        self._kept.pop(episode, None)
