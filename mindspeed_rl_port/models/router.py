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

from mindspeed_rl_port.models.packed import Packed


class Router(TopKRouter):  # type: ignore[misc]
    packed: Packed

    def __init__(
        self, config: TransformerConfig, renormalise: bool, per_sequence: bool, place: int, **others: Any
    ) -> None:
        super().__init__(config, **others)
        self.renormalise, self.per_sequence = renormalise, per_sequence
        self.place = place  # among the whole model's layers with experts
        if self.score_function == "sigmoid":
            self.selection_bias = nn.Buffer(torch.zeros(self.num_experts, dtype=torch.float32))

    def see_batch(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """A pre-hook of the whole layer, which recompute runs again with the right micro-batch."""
        self.packed = kwargs["packed_seq_params"]

    def gating(self, hidden: Tensor) -> Tensor:
        if self.weight.requires_grad:
            return super().gating(hidden)
        # Megatron's would compute a frozen weight's gradient, and keep its input for that.
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(hidden.float(), self.weight.float(), bias)

    def routing(self, logits: Tensor, **unused: Any) -> tuple[Tensor, Tensor]:
        logits = logits.flatten(0, 1)
        if self.score_function == "sigmoid":
            scores = logits.sigmoid()
            chosen = _top(self._within_best_groups(scores.detach() + self.selection_bias), self.topk)
        else:
            scores = logits.softmax(-1)
            chosen = _top(scores, self.topk)
        if replay := self.packed.replay:
            chosen = replay.choose(self.place, chosen, self.tp_group.rank())
        if self.renormalise and self.score_function == "softmax":  # the same, in a third of the kernels
            weights = logits.where(chosen, -torch.inf).softmax(-1)
        else:
            weights = _normalised(scores * chosen) if self.renormalise else scores * chosen
        if (factor := self.config.moe_router_topk_scaling_factor or 1) != 1:
            weights = weights * factor
        if self.config.moe_aux_loss_coeff and torch.is_grad_enabled():
            weights = MoEAuxLossAutoScaler.apply(weights, self._balance_loss(_normalised(scores)))
        return weights, chosen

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


def _top(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(count).indices, True)


def _normalised(values: Tensor) -> Tensor:
    return values / (values.sum(-1, keepdim=True) + 1e-20)
