"""The forward pass of a layer with experts: tokens go to their experts, and the results come back summed.

It takes the place of Megatron's, whose dispatcher adds the copies up with atomic operations in the model's
dtype. In bf16 that rounds once for each expert, in an order that an accelerator changes from pass to pass.
Here the sums are in fp32 and in a fixed order. One sort orders the copies, and the host works out every size
from one small tensor, where Megatron launches a kernel and a copy for each.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from megatron.core.tensor_parallel import (
    all_to_all,
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from numpy.typing import NDArray
from torch import Tensor

from mindspeed_rl_port.devices.copies import Order

SumRows = Callable[[Tensor, Tensor], Tensor]


def install(layer: Any, sum_rows: SumRows) -> None:
    """The layer's router must return each copy's weight, and their Order."""
    layer.forward = functools.partial(_forward, layer, sum_rows)


def _forward(
    layer: Any, sum_rows: SumRows, hidden: Tensor, *unused: Any, **others: Any
) -> tuple[Tensor, None]:
    shared = layer.shared_experts_compute(hidden)
    weights, order = layer.router(hidden)
    results = _on_the_experts_ranks(
        layer, _Copy.apply(hidden.flatten(0, 1), order, sum_rows), weights, order.starts
    )
    output = _Sum.apply(results, order, sum_rows).view(hidden.shape)
    return output if shared is None else output + shared, None


def _on_the_experts_ranks(layer: Any, rows: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    """Copies cross the EP group, and the ranks that split an expert then pool what they have received."""
    groups = layer.token_dispatcher
    across, within = groups.ep_group, groups.tp_group
    all_starts = gather_from_sequence_parallel_region(starts, group=groups.tp_ep_group).cpu().numpy()
    # [sender's rank within, sender's rank across, receiver's rank across, its expert]
    counts = np.diff(all_starts.reshape(across.size(), within.size(), -1)).swapaxes(0, 1)
    counts = counts.reshape(within.size(), across.size(), across.size(), -1)
    ours = counts[:, :, across.rank()]
    sent, received = counts[within.rank(), across.rank()].sum(1).tolist(), ours[within.rank()].sum(1).tolist()
    pooled = ours.sum((1, 2)).tolist()

    rows, weights = (all_to_all(across, tensor, received, sent) for tensor in (rows, weights))
    if within.size() > 1:
        rows, weights = (
            gather_from_sequence_parallel_region(tensor, group=within, output_split_sizes=pooled)
            for tensor in (rows, weights)
        )
    runs = ours.reshape(-1, ours.shape[2])
    if is_mixed := min(runs.shape) > 1:
        there, back = torch.from_numpy(_by_expert(runs)).to(rows.device, non_blocking=True)
        rows, weights = _Reorder.apply(rows, there, back), _Reorder.apply(weights, there, back)
    rows, _ = layer.experts(rows, torch.from_numpy(runs.sum(0)), weights)
    if is_mixed:
        rows = _Reorder.apply(rows, back, there)
    if within.size() > 1:
        rows = reduce_scatter_to_sequence_parallel_region(
            rows.float(), group=within, input_split_sizes=pooled
        ).to(rows.dtype)
    return all_to_all(across, rows, sent, received)


def _by_expert(runs: NDArray[Any]) -> NDArray[Any]:
    """Rows arrive in runs of these lengths, [sender, expert]. Gives their order by expert, and back."""
    ends = runs.cumsum().reshape(runs.shape)
    moves = ends - runs.T.cumsum().reshape(runs.T.shape).T
    there, back = moves.T.repeat(runs.T.ravel()), (-moves).repeat(runs.ravel())
    return np.stack([there, back]) + np.arange(len(there))


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Order, sum_rows: SumRows) -> Tensor:
        ctx.places, ctx.sum_rows = order.places, sum_rows
        return tokens.index_select(0, order.sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.sum_rows(grad, ctx.places), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, order: Order, sum_rows: SumRows) -> Tensor:
        ctx.sources = order.sources
        return sum_rows(copies, order.places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad.index_select(0, ctx.sources), None, None


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: Tensor, back: Tensor) -> Tensor:
        ctx.back = back
        return rows.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad.index_select(0, ctx.back), None, None
