"""The fused operations that a device may offer. They change no parameter's name or shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn


class GroupedGemm(Protocol):
    """Weight i is [outputs, inputs] and serves the next counts[i] rows. There is at least one row."""

    def forward(self, rows: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor: ...

    def rows_gradient(self, grad: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor: ...

    def weight_gradients(self, grad: Tensor, rows: Tensor, counts: list[int]) -> Sequence[Tensor]:
        """That of a weight with no rows may hold anything."""


class Softmax(NamedTuple):
    """The head's work on logits [row, column]. Both start with them, the labels' columns and 1 / temperature.

    With x = logit / temperature - peak, `fold` takes and gives the running peak, the sums of exp(x) and of
    x exp(x), and the label's x + peak. `gradient` takes peak, slope, tilt and d_label, and gives
    exp(x) (slope - x tilt), plus d_label at the label. All these are [row, 1].
    """

    fold: Callable[..., tuple[Tensor, ...]]
    gradient: Callable[..., Tensor]


@dataclass(frozen=True)
class FusedKernels:
    """None leaves the plain torch code in place."""

    norm: Callable[..., nn.Module] | None = None  # built like nn.RMSNorm(size, eps=, dtype=)
    linears: tuple[Callable[..., nn.Module], Callable[..., nn.Module]] | None = None  # column-, row-parallel
    swiglu: Callable[[Tensor], Tensor] | None = None
    # Takes x [rows, 1, heads, dim], and cos and sin [rows, 1, 1, dim]. Channel i pairs with i + dim / 2,
    # and has the same angle.
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    grouped_gemm: GroupedGemm | None = None
    softmax: Softmax | None = None
    adam: bool = False  # torch has a one-pass Adam for this device


def plain_swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=-1)
    return nn.functional.silu(gate) * up


class GroupedLinear(torch.autograd.Function):
    """A trained weight gets a gradient even with no rows, as Megatron's overlapped reduction counts them."""

    @staticmethod
    def forward(ctx: Any, gemm: GroupedGemm, counts: list[int], rows: Tensor, *weights: Tensor) -> Tensor:
        rows = rows.contiguous()
        ctx.save_for_backward(rows if weights[0].requires_grad else None, *weights)
        ctx.gemm, ctx.counts = gemm, counts
        return gemm.forward(rows, weights, counts) if len(rows) else rows.new_empty(0, len(weights[0]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        rows, *weights = ctx.saved_tensors
        grad, gemm, counts, inputs = grad.contiguous(), ctx.gemm, ctx.counts, weights[0].shape[1]
        d_rows = gemm.rows_gradient(grad, weights, counts) if len(grad) else grad.new_empty(0, inputs)
        if rows is None:  # the weights are frozen
            return None, None, d_rows, *[None] * len(weights)
        found = gemm.weight_gradients(grad, rows, counts) if len(grad) else map(torch.empty_like, weights)
        return (
            None,
            None,
            d_rows,
            *(d if count else d.zero_() for d, count in zip(found, counts, strict=True)),
        )
