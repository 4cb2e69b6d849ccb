"""The operations that torch.compile turns into one kernel each. They compute in fp32 and round once.

Gradients are written out, so that each keeps only its input, and no backward graph is compiled by surprise.
A pair of halves is a dimension of size 2, since joining two results would compute both for each element.
"""

from typing import Any

import torch
from torch import Tensor

from mindspeed_rl_port.devices.compiled import Compiled, constant
from mindspeed_rl_port.devices.copies import Order
from mindspeed_rl_port.devices.fused import FusedKernels, Softmax, rebased

_LOWEST_EXPONENT = -200.0  # its exp is 0 in fp32, and unlike -inf it can be multiplied by that


def _is_second_half(like: Tensor) -> Tensor:
    return torch.arange(2, device=like.device).unsqueeze(1) == 1


@Compiled
def _swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.float().chunk(2, dim=1)
    return (gate * gate.sigmoid() * up).to(hidden.dtype)


def _swiglu_slopes(hidden: Tensor, grad: Tensor) -> Tensor:
    """[row, half, unit]"""
    # Expanded first, or the compiler would store the sigmoid in a kernel of its own.
    gate, up = (half.unsqueeze(1).expand(-1, 2, -1).float() for half in hidden.chunk(2, dim=1))
    opened = gate.sigmoid()
    slopes = opened * torch.where(_is_second_half(hidden), gate, up * (1 + gate * (1 - opened)))
    return slopes * grad.float().unsqueeze(1)


@Compiled
def _swiglu_gradient(hidden: Tensor, grad: Tensor) -> Tensor:
    return _swiglu_slopes(hidden, grad).flatten(1).to(hidden.dtype)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor) -> Tensor:
        ctx.save_for_backward(hidden)
        return _swiglu(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return _swiglu_gradient(*ctx.saved_tensors, grad)


def swiglu(hidden: Tensor) -> Tensor:
    return _SwiGLU.apply(hidden.flatten(0, -2)).unflatten(0, hidden.shape[:-1])


@Compiled
def _weighted_swiglu(hidden: Tensor, weights: Tensor) -> Tensor:
    gate, up = hidden.float().chunk(2, dim=1)
    return (gate * gate.sigmoid() * up * weights.unsqueeze(1)).to(hidden.dtype)


@Compiled
def _weighted_swiglu_gradient(hidden: Tensor, weights: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    slopes = _swiglu_slopes(hidden, grad).flatten(1)
    is_up = torch.arange(hidden.shape[1], device=hidden.device) >= grad.shape[1]
    d_weights = torch.where(is_up, slopes * hidden, 0).sum(1)  # the output is linear in `up`
    return (slopes * weights.unsqueeze(1)).to(hidden.dtype), d_weights


class _WeightedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weights)
        return _weighted_swiglu(hidden, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return _weighted_swiglu_gradient(*ctx.saved_tensors, grad)  # type: ignore[no-any-return]


@Compiled
def _sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    total = rows[places[:, 0]].float()
    for choice in range(1, places.shape[1]):
        total = total + rows[places[:, choice]]
    return total.to(rows.dtype)


@Compiled
def _chosen_softmax(scores: Tensor, chosen: Tensor, picks: Tensor) -> Tensor:
    tokens = picks // chosen.shape[1]
    own = scores[tokens, chosen.flatten()[picks]]
    # An exp that overflows gives the right weight, which is 0.
    return 1 / (scores[tokens.unsqueeze(1), chosen[tokens]] - own.unsqueeze(1)).exp().sum(1)


@Compiled
def _chosen_softmax_gradient(
    scores: Tensor, chosen: Tensor, places: Tensor, weights: Tensor, grad: Tensor
) -> Tensor:
    """`scores` only gives the shape."""
    experts = torch.arange(scores.shape[1], device=scores.device)
    place = torch.full_like(scores, -1, dtype=places.dtype)
    for choice in range(chosen.shape[1]):
        place = torch.where(chosen[:, choice, None] == experts, places[:, choice, None], place)
    weights, grad = torch.where(place < 0, 0, weights[place]), grad[place]
    return weights * (grad - (weights * grad).sum(1, keepdim=True))


class _ChosenSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, order: Order) -> Tensor:
        weights: Tensor = _chosen_softmax(scores, order.chosen, order.picks)
        ctx.save_for_backward(scores, order.chosen, order.places, weights)
        return weights

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _chosen_softmax_gradient(*ctx.saved_tensors, grad), None


@Compiled
def _turned(rows: Tensor, cos: Tensor, sin: Tensor, direction: Tensor) -> Tensor:
    halves, cos, sin = (tensor.float().unflatten(-1, (2, -1)) for tensor in (rows, cos, sin))
    signed = torch.where(_is_second_half(rows), sin, -sin) * direction
    return (halves * cos + halves.flip(-2) * signed).flatten(-2).to(rows.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(rows, cos, sin, constant(1.0, rows.device))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _turned(grad, *ctx.saved_tensors, constant(-1.0, grad.device)), None, None


@Compiled
def _blended(output: Tensor, block_output: Tensor, lead: Tensor) -> Tensor:
    share = lead.unsqueeze(-1).expand_as(output).sigmoid()
    return output.copy_(output.float() + (block_output.float() - output) * share)


def merge(output: Tensor, lse: Tensor, block_output: Tensor, block_lse: Tensor) -> tuple[Tensor, Tensor]:
    """In place, which spares the caller two copies."""
    lead = torch.sub(block_lse, lse, out=lse.new_empty(lse.shape))  # row by row, whatever the kernel gave
    return _blended(output, block_output, lead), torch.logaddexp(lse, block_lse, out=lse)


def _is_label(logits: Tensor, places: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == places


@Compiled
def _fold(
    logits: Tensor,
    places: Tensor,
    scale: Tensor,
    earlier: Tensor,
    mass: Tensor,
    moment: Tensor,
    label: Tensor,
) -> tuple[Tensor, ...]:
    scaled = logits.float() * scale
    peak = earlier.maximum(scaled.amax(1, keepdim=True))
    shifted = (scaled - peak).clamp(min=_LOWEST_EXPONENT)
    mass, moment = rebased(mass, moment, peak - earlier)
    return (
        peak,
        mass + shifted.exp().sum(1, keepdim=True),
        moment + (shifted * shifted.exp()).sum(1, keepdim=True),
        label + torch.where(_is_label(logits, places), scaled, 0).sum(1, keepdim=True),
    )


@Compiled
def _logit_gradient(
    logits: Tensor, places: Tensor, scale: Tensor, peak: Tensor, slope: Tensor, tilt: Tensor, d_label: Tensor
) -> Tensor:
    shifted = (logits.float() * scale - peak).clamp(min=_LOWEST_EXPONENT)
    spread = shifted.exp() * (slope - shifted * tilt)
    return (spread + torch.where(_is_label(logits, places), d_label, 0)).to(logits.dtype)


COMPILED = FusedKernels(
    swiglu=swiglu,
    rotate=_Rotate.apply,
    softmax=Softmax(_fold, _logit_gradient),
    weighted_swiglu=_WeightedSwiGLU.apply,
    sum_rows=_sum_rows,
    chosen_softmax=_ChosenSoftmax.apply,
    merge=merge,
)
