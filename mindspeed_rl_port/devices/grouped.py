"""All of a rank's experts in one matrix product, with its gradients."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from mindspeed_rl_port.devices.fused import GroupedGemm


class GroupedLinear(torch.autograd.Function):
    """A trained weight gets a gradient even with no rows, as Megatron's overlapped reduction counts them.

    With `adds`, the gradients go straight into Megatron's fp32 buffer, and it is told to pass them over.
    """

    @staticmethod
    def forward(
        ctx: Any, gemm: GroupedGemm, counts: list[int], adds: bool, rows: Tensor, *weights: Tensor
    ) -> Tensor:
        rows = rows.contiguous()
        ctx.save_for_backward(rows if weights[0].requires_grad else None, *weights)
        ctx.gemm, ctx.counts = gemm, counts
        ctx.parameters = weights if adds and hasattr(weights[0], "main_grad") else ()
        return gemm.forward(rows, weights, counts) if len(rows) else rows.new_empty(0, len(weights[0]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        rows, *weights = ctx.saved_tensors
        grad, gemm, counts, inputs = grad.contiguous(), ctx.gemm, ctx.counts, weights[0].shape[1]
        d_rows = gemm.rows_gradient(grad, weights, counts) if len(grad) else grad.new_empty(0, inputs)
        if rows is None:  # the weights are frozen
            return None, None, None, d_rows, *[None] * len(weights)
        if len(grad):
            stacked = gemm.weight_gradients(grad, rows, counts)
        else:
            stacked = grad.new_empty(len(weights), *weights[0].shape)
        for expert in (expert for expert, count in enumerate(counts) if not count):
            stacked[expert].zero_()
        if ctx.parameters:
            _add_to([weight.main_grad for weight in ctx.parameters], stacked)
            for weight in ctx.parameters:
                weight.grad_added_to_main_grad = True
        return None, None, None, d_rows, *stacked.unbind()


def _as_one(parts: Sequence[Tensor]) -> Tensor | None:
    """A view of them all, if they lie in one buffer at even steps, as Megatron's mostly do."""
    first, buffer = parts[0].detach(), parts[0].untyped_storage()
    steps = {b.storage_offset() - a.storage_offset() for a, b in pairwise(parts)}
    if len(steps) != 1 or min(steps) <= 0 or any(part.untyped_storage() is not buffer for part in parts):
        return None
    return first.as_strided((len(parts), *first.shape), (*steps, *first.stride()))


def _stacked(weights: Sequence[Tensor]) -> Tensor:
    """With a distributed optimizer, that takes no copy."""
    view = _as_one(weights)
    if view is None or any(
        size * view.element_size() % 16 for size in (view.storage_offset(), view.stride(0))
    ):
        return torch.stack(list(weights))
    return view


def _add_to(totals: Sequence[Tensor], stacked: Tensor) -> None:
    if (view := _as_one(totals)) is not None:
        view.add_(stacked)
    else:
        for total, part in zip(totals, stacked, strict=True):
            total.add_(part)


class TorchGemm:
    """It is one product in bf16 on Hopper and later. Elsewhere torch loops over the experts itself."""

    def forward(self, rows: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor:
        return _multiply(rows, _stacked(weights).mT, counts)

    def rows_gradient(self, grad: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor:
        return _multiply(grad, _stacked(weights), counts)

    def weight_gradients(self, grad: Tensor, rows: Tensor, counts: list[int]) -> Tensor:
        if not _is_aligned(grad, rows):
            return torch.stack([a.T @ b for a, b in zip(grad.split(counts), rows.split(counts), strict=True)])
        return torch.nn.functional.grouped_mm(grad.T, rows, offs=_ends(tuple(counts), grad.device))


def _multiply(rows: Tensor, matrices: Tensor, counts: list[int]) -> Tensor:
    if not _is_aligned(rows, matrices):
        return torch.cat(list(map(torch.mm, rows.split(counts), matrices)))
    return torch.nn.functional.grouped_mm(rows, matrices, offs=_ends(tuple(counts), rows.device))


def _is_aligned(*operands: Tensor) -> bool:
    """The kernel reads 16 bytes at a time, which an adapter's rank need not fill."""
    return not any(operand.shape[-1] * operand.element_size() % 16 for operand in operands)


@functools.lru_cache(maxsize=256)  # a layer's backward pass finds those of its forward pass
def _ends(counts: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(list(accumulate(counts)), dtype=torch.int32).to(device, non_blocking=True)
