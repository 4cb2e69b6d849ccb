"""The second kernel: the three operations of a gated delta net. Each is plain torch, or a faster form.

devices/delta_rule.py states the rule and its shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mindspeed_rl_port.devices.delta_rule import chunked_rule
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.families.delta import DeltaSizes


def as_heads(channels: Tensor, sizes: DeltaSizes) -> list[Tensor]:
    """The convolution's channels as the rule's queries, keys and values."""
    keys, dims = sizes.key_heads * sizes.key_dim, (sizes.key_dim, sizes.key_dim, sizes.value_dim)
    parts = channels.split([keys, keys, sizes.value_channels], dim=1)
    return [part.unflatten(1, (-1, dim)) for part, dim in zip(parts, dims, strict=True)]


class _Convolution(torch.autograd.Function):
    """By shifted rows, since a vendor's convolution plans anew for each length. It keeps only its inputs."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return nn.functional.silu(_filtered(rows, _taps(weight)), inplace=True).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        rows, weight = ctx.saved_tensors
        taps, d_weight = _taps(weight), None
        grad = torch.ops.aten.silu_backward(grad.float(), _filtered(rows, taps))
        if ctx.needs_input_grad[1]:
            sums = [(grad[back:] * rows[: -back or None]).sum(0) for back in reversed(range(len(taps)))]
            d_weight = torch.stack(sums, dim=1).to(weight.dtype)
        d_rows = grad * taps[0]
        for back in range(1, len(taps)):
            d_rows[:-back].addcmul_(grad[back:], taps[back])
        return d_rows.to(rows.dtype), d_weight


def _taps(weight: Tensor) -> Tensor:
    """[rows back, channels], in fp32."""
    return weight.flip(1).T.contiguous().float()


def _filtered(rows: Tensor, taps: Tensor) -> Tensor:
    total = rows * taps[0]
    for back in range(1, len(taps)):
        total[back:].addcmul_(rows[:-back], taps[back])
    return total


def _convolve(rows: Tensor, weight: Tensor) -> Tensor:
    return _Convolution.apply(rows, weight)


def _gated_norm(rows: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    def in_fp32(rows: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        normed = nn.functional.rms_norm(rows.float(), weight.shape, weight.float(), eps)
        return (normed * nn.functional.silu(gate.float())).to(rows.dtype)

    return checkpoint(in_fp32, rows, gate, weight, use_reentrant=False, preserve_rng_state=False)


@dataclass(frozen=True)
class DeltaKernel:
    # SiLU of a causal convolution of rows [rows, channels] with weight [channels, width], from zeros.
    convolution: Callable[[Tensor, Tensor], Tensor] = _convolve
    rule: Callable[..., tuple[Tensor, Tensor]] = chunked_rule
    # RMSNorm of rows [rows, heads, dim] with weight [dim] and an epsilon, times SiLU of the gate.
    gated_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor] = _gated_norm

    @classmethod
    def of(cls, fused: FusedKernels) -> "DeltaKernel":
        return cls(
            fused.delta_convolution or _convolve,
            fused.delta_rule or chunked_rule,
            fused.delta_norm or _gated_norm,
        )
