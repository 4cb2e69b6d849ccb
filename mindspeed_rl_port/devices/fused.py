"""The fused operations that a device may offer. They change no parameter's name or shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn


class GroupedGemm(Protocol):
    """Weight i is [outputs, inputs] and serves the next counts[i] rows. There is at least one row."""

    def forward(self, rows: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor: ...

    def backward(
        self, grad: Tensor, rows: Tensor, weights: Sequence[Tensor], counts: list[int]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The gradients of the rows and the weights. That of a weight with no rows may hold anything."""


@dataclass(frozen=True)
class FusedKernels:
    """None leaves the plain torch code in place."""

    norm: Callable[..., nn.Module] | None = None  # built like nn.RMSNorm(size, eps=, dtype=)
    linears: tuple[Callable[..., nn.Module], Callable[..., nn.Module]] | None = None  # column-, row-parallel
    swiglu: Callable[[Tensor], Tensor] | None = None
    # Takes x [rows, 1, heads, dim], and cos and sin [rows, 1, 1, dim]. Channel i pairs with i + dim / 2.
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    grouped_gemm: GroupedGemm | None = None
    adam: bool = False  # torch has a one-pass Adam for this device


def plain_swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=-1)
    return nn.functional.silu(gate) * up


class GroupedLinear(torch.autograd.Function):
    """Every weight gets a gradient, even with no rows, since Megatron's overlapped reduction counts them."""

    @staticmethod
    def forward(ctx: Any, gemm: GroupedGemm, counts: list[int], rows: Tensor, *weights: Tensor) -> Tensor:
        rows = rows.contiguous()
        ctx.save_for_backward(rows, *weights)
        ctx.gemm, ctx.counts = gemm, counts
        return gemm.forward(rows, weights, counts) if len(rows) else rows.new_empty(0, len(weights[0]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        rows, *weights = ctx.saved_tensors
        if not len(rows):
            return None, None, torch.zeros_like(rows), *map(torch.zeros_like, weights)
        d_rows, d_weights = ctx.gemm.backward(grad.contiguous(), rows, weights, ctx.counts)
        d_weights = [d if count else d.zero_() for d, count in zip(d_weights, ctx.counts, strict=True)]
        return None, None, d_rows, *d_weights
