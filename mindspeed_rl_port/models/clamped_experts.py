"""Experts with biases and a clamped gate, around the linear layers that Megatron built for plain ones."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mindspeed_rl_port.families.shape import Clamp

# Takes one linear layer of each expert, the rows in the experts' order, and how many each expert has.
Multiply = Callable[[Sequence[Any], Tensor, list[int]], Tensor]


def _one_by_one(linears: Sequence[Any], rows: Tensor, counts: list[int]) -> Tensor:
    return torch.cat([linear(own)[0] for linear, own in zip(linears, rows.split(counts), strict=True)])


class ClampedExperts(nn.Module):
    """Ranks that split an expert sum their outputs, so each holds and adds a part of the last bias.

    Megatron's own experts refuse biases under tensor parallelism.
    """

    def __init__(self, stock: SequentialMLP, clamp: Clamp) -> None:
        super().__init__()
        self.local_experts, self.num_local_experts = stock.local_experts, stock.num_local_experts
        self.multiply: Multiply = _one_by_one
        self._clamp, hidden, group = clamp, stock.config.hidden_size, stock.tp_group
        width = -(-hidden // group.size())
        self._bias_margins = (group.rank() * width, hidden - (group.rank() + 1) * width)
        for expert in self.local_experts:
            first, second = expert.linear_fc1, expert.linear_fc2
            first.bias = nn.Parameter(first.weight.new_empty(len(first.weight)))
            second.bias = nn.Parameter(second.weight.new_empty(width))

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        counts = tokens_per_expert.tolist()
        first, second = zip(*((e.linear_fc1, e.linear_fc2) for e in self.local_experts), strict=True)
        # As a product with this, a bias gets its gradient in one sum. A lookup would add it up in bf16.
        owners = _owners(counts, rows)
        hidden = self.multiply(first, rows, counts).addmm(owners, _biases(first))
        hidden = checkpoint(
            _activated, hidden, probs, self._clamp, use_reentrant=False, preserve_rng_state=False
        )
        output = self.multiply(second, hidden, counts)
        weights = owners * probs.to(rows.dtype).unsqueeze(1)
        return output.addmm(weights, nn.functional.pad(_biases(second), self._bias_margins)), None


def _owners(counts: list[int], rows: Tensor) -> Tensor:
    """[row, expert], 1 where the row is the expert's."""
    bounds = torch.tensor([0, *accumulate(counts)]).to(rows.device, non_blocking=True)
    places = torch.arange(len(rows), device=rows.device).unsqueeze(1)
    return ((bounds[:-1] <= places) & (places < bounds[1:])).to(rows.dtype)


def _biases(linears: Sequence[Any]) -> Tensor:
    """Only after the layers were called, which is what makes Megatron wait for an overlapped gather."""
    return torch.stack([linear.bias for linear in linears])


def _activated(hidden: Tensor, probs: Tensor, clamp: Clamp) -> Tensor:
    gate, up = hidden[:, 0::2].clamp(max=clamp.limit), hidden[:, 1::2].clamp(-clamp.limit, clamp.limit)
    return (gate * (gate * clamp.sharpness).sigmoid() * (up + 1) * probs.unsqueeze(1)).to(hidden.dtype)
