"""torch's RMSNorm on CUDA, which is one kernel that keeps only its input and a scale for each row."""

from typing import Any

import torch
from torch import Tensor

from simulator.kernels import Kernel


def install(aten: torch.library.Library) -> None:
    aten.impl("_fused_rms_norm", Kernel("_fused_rms_norm", _forward), "PrivateUse1")
    aten.impl("_fused_rms_norm_backward", Kernel("_fused_rms_norm_backward", _backward), "PrivateUse1")


def _forward(rows: Tensor, shape: Any, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = (rows.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (rows * scale * weight).to(rows.dtype), scale


def _backward(
    grad: Tensor, rows: Tensor, shape: Any, scale: Tensor, weight: Tensor, wanted: Any
) -> tuple[Tensor, Tensor]:
    unit, d_unit = rows * scale, grad.float() * weight
    d_rows = (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)) * scale
    return d_rows.to(rows.dtype), (grad * unit).flatten(0, -2).sum(0).to(weight.dtype)
