"""Expert routing as transformers does it, with a balance loss over real tokens only.

Megatron's router ranks expert groups by a different number of scores, always renormalises sigmoid
scores, moves the selection bias, and loses its padding mask under pipelines and block recompute.
"""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from mindspeed_rl_port.devices.copies import Order, order_of, plain_chosen_softmax
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.models.packed import Packed


class Router(TopKRouter):  # type: ignore[misc]
    packed: Packed
    fused, gradient_accumulation_fusion = FusedKernels(), False

    def __init__(
        self, config: TransformerConfig, renormalise: bool, per_sequence: bool, place: int, **others: Any
    ) -> None:
        super().__init__(config, **others)
        self.renormalise, self.per_sequence = renormalise, per_sequence
        self.place = place  # among the whole model's layers with experts
        if self.score_function == "sigmoid":
            self.selection_bias = nn.Buffer(torch.zeros(self.num_experts, dtype=torch.float32))

    def use(self, fused: FusedKernels) -> None:
        self.fused = fused
        self.gradient_accumulation_fusion = bool(fused.fp32_product and fused.add_product)

    def see_batch(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """A pre-hook of the whole layer, which recompute runs again with the right micro-batch."""
        self.packed = kwargs["packed_seq_params"]

    def gating(self, hidden: Tensor) -> Tensor:
        if self.gradient_accumulation_fusion:
            logits = _Gate.apply(hidden, self.weight, self.fused)
            return logits if self.bias is None else logits + self.bias
        if self.weight.requires_grad:
            return super().gating(hidden)
        # Megatron's would compute a frozen weight's gradient, and keep its input for that.
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(hidden.float(), self.weight.float(), bias)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Order]:
        """The weight of each copy of a token, and the order that the copies are in."""
        logits = self.gating(hidden.flatten(0, 1))
        is_sigmoid = self.score_function == "sigmoid"
        ranked = logits.detach()
        if is_sigmoid:
            ranked = self._within_best_groups(ranked.sigmoid() + self.selection_bias)
        chosen = ranked.topk(self.topk).indices
        if replay := self.packed.replay:
            chosen = replay.choose(self.place, chosen, self.tp_group.rank())
        order = order_of(chosen, self.num_experts)
        if self.renormalise:  # scores that are scaled to a sum of 1 are the softmax of their logarithms
            softmax = self.fused.chosen_softmax or plain_chosen_softmax
            weights = softmax(nn.functional.logsigmoid(logits) if is_sigmoid else logits, order)
        else:
            weights = self._scores(logits).gather(1, chosen).flatten().index_select(0, order.picks)
        if (factor := self.config.moe_router_topk_scaling_factor or 1) != 1:
            weights = weights * factor
        if self.config.moe_aux_loss_coeff and torch.is_grad_enabled():
            weights = MoEAuxLossAutoScaler.apply(
                weights, self._balance_loss(_normalised(self._scores(logits)))
            )
        return weights, order

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.score_function == "sigmoid" else logits.softmax(-1)

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        groups = scores.unflatten(1, (self.config.moe_router_num_groups, -1))
        best = _top(groups.topk(2).values.sum(-1), self.config.moe_router_group_topk)
        return groups.masked_fill(~best.unsqueeze(-1), -torch.inf).flatten(1)

    def _balance_loss(self, shares: Tensor) -> Tensor:
        """This rank's part of experts * sum(load * mean share), weighted by its share of the mini-batch."""
        segments = self.packed.segments.chunk(self.tp_group.size())[self.tp_group.rank()]
        pools = segments if self.per_sequence else segments.clamp(max=1)  # pool 0 is padding
        counts = shares.new_zeros(len(self.packed.layout.lengths) + 1, self.num_experts)
        counts.index_add_(0, pools, _top(shares, self.topk).float())
        torch.distributed.all_reduce(counts, group=self.tp_cp_group)
        counts[0] = 0
        scale: float = self.config.moe_aux_loss_coeff * self.num_experts * self.packed.token_weight
        return (_normalised(counts)[pools] * shares).sum() * scale


class _Gate(torch.autograd.Function):
    """Logits in fp32, with no fp32 copy of either factor. Backward is that of any other linear layer."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Any, fused: Any) -> Tensor:
        ctx.save_for_backward(hidden if weight.requires_grad else None)
        ctx.weight, ctx.add_product = weight, fused.add_product
        return fused.fp32_product(hidden, weight)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (hidden,), grad = ctx.saved_tensors, grad.to(ctx.weight.dtype)
        if hidden is not None:
            ctx.add_product(hidden, grad, ctx.weight.main_grad)
        return grad @ ctx.weight, None, None


def _top(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(count).indices, True)


def _normalised(values: Tensor) -> Tensor:
    return values / (values.sum(-1, keepdim=True) + 1e-20)
