"""The two products of an adapter, added in place to the frozen layer's output and to its input's gradient.

At a low rank their cost is the passes over those two tensors, which autograd would each copy once more.
"""

from typing import Any

import torch
from torch import Tensor

from mindspeed_rl_port.devices.matmul import add_product_, matmul


def _outer_sum(narrow: Tensor, wide: Tensor) -> Tensor:
    """[rank, width]. The other way round, a CPU would transpose the wide one."""
    return matmul(narrow.flatten(0, -2).T, wide.flatten(0, -2))


class Narrow(torch.autograd.Function):
    """The rows again, for the frozen layer alone to read, and rows @ A.T."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows, a)
        return rows, matmul(rows, a.T)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_narrow: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        rows, a = ctx.saved_tensors
        return add_product_(d_rows.contiguous(), d_narrow, a), _outer_sum(d_narrow, rows)


class AddWidened(torch.autograd.Function):
    """output + scale * narrow @ B.T, in the memory of `output`, which a linear layer does not keep."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, narrow: Tensor, b: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(narrow, b)
        ctx.scale = scale
        # Autograd refuses to mark it as changed where a collective has handed it on as a view.
        return add_product_(output.detach().contiguous(), narrow, b.T, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        narrow, b = ctx.saved_tensors
        d_b = torch.mul(_outer_sum(narrow, grad).T, ctx.scale, out=torch.empty_like(b))
        return grad, matmul(grad, b).mul_(ctx.scale), d_b, None
