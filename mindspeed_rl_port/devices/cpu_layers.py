"""RMSNorm, SwiGLU and RoPE with their gradients written out.

torch has no CPU kernel for these, and autograd keeps and traverses every intermediate result. These keep
one tensor of their input's size, which halves a layer's activations.
"""

from typing import Any

import torch
from torch import Tensor, nn


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = hidden.to(torch.float32, copy=True)
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight))
        scale.add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return wide.mul_(scale).mul_(weight.float()).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:  # type: ignore[override]
        hidden, weight, scale = ctx.saved_tensors
        wide, grad = hidden.float(), grad.to(torch.float32, copy=True).mul_(scale)
        products, gains = grad * wide, weight.float()
        along = (products @ gains).unsqueeze(-1).mul_(scale.square())
        d_hidden = grad.mul_(gains).addcmul_(wide, along, value=-1 / len(weight))
        d_weight = products.flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return d_hidden.to(hidden.dtype), d_weight, None


class CpuRMSNorm(nn.RMSNorm):
    def forward(self, hidden: Tensor) -> Tensor:
        return _Normalise.apply(hidden, self.weight, self.eps)


class SwiGLU(torch.autograd.Function):
    """It keeps the output's derivatives by both halves, in place of the halves, so SiLU runs once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor) -> Tensor:
        gate, up = hidden.tensor_split(2, dim=-1)
        if not ctx.needs_input_grad[0]:
            return nn.functional.silu(gate).mul_(up)
        slopes = hidden.new_empty(hidden.shape)
        by_gate, by_up = slopes.tensor_split(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=by_up)
        torch.ops.aten.silu_backward.grad_input(up, gate, grad_input=by_gate)
        ctx.save_for_backward(slopes)
        return by_up * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        (slopes,) = ctx.saved_tensors
        return (slopes.unflatten(-1, (2, -1)) * grad.unsqueeze(-2)).flatten(-2)  # type: ignore[no-any-return]


def _turned(rows: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor) -> Tensor:
    half, turned = rows.shape[-1] // 2, rows * cos
    turned[..., :half].addcmul_(rows[..., half:], into_first)
    turned[..., half:].addcmul_(rows[..., :half], into_second)
    return turned


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, dim=-1)
        return _turned(rows, cos, -first, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, dim=-1)
        return _turned(grad, cos, second, -first), None, None
