"""The heads. For each local output they return a log-prob and an entropy, or a value and zero."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mindspeed_rl_port.devices.fused import Softmax, rebased
from mindspeed_rl_port.devices.matmul import operand, product
from mindspeed_rl_port.models.logits import Sums, chunks_of
from mindspeed_rl_port.models.packed import Packed

Outputs = tuple[Tensor, Tensor]


class _LogProbs(torch.autograd.Function):
    """Logits exist for a chunk of this rank's vocabulary at a time, and are recomputed in backward.

    It returns one weight gradient even for no rows, since Megatron's overlapped reduction counts them.
    With a frozen weight, a log-prob's gradient is one vector for each row. The forward pass sums that up, so
    only an entropy term makes the backward pass recompute.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, packed: Packed, head: "LanguageHead") -> Outputs:
        group = head.tp_group
        first_id = group.rank() * len(weight)
        real, labels = weight[: max(head.vocab_size - first_id, 0)], packed.labels - first_id
        zeros = [hidden.new_zeros((len(hidden), 1), dtype=torch.float32) for _ in range(3)]
        sums = Sums(torch.full_like(zeros[0], -1e30), *zeros)
        is_frozen = ctx.needs_input_grad[0] and not ctx.needs_input_grad[1]
        # Sums exp(x) times the weight's rows. Without the label's, a probability near 1 loses no precision.
        others = torch.zeros_like(hidden, dtype=torch.float32) if is_frozen else None
        for chunk in chunks_of(operand(hidden), real, labels, packed.temperature, head.softmax):
            earlier, sums = sums.peak, chunk.fold(sums, packed.with_entropy, keep_masses=is_frozen)
            if others is not None:
                others.mul_((earlier - sums.peak).exp()).add_(product(chunk.other_masses(), chunk.weight))

        local = torch.stack(sums)
        shards = local.new_empty((group.size(), *local.shape))
        dist.all_gather_into_tensor(shards.flatten(0, 1), local, group=group)
        peaks, masses, moments, label_logits = shards.unbind(1)
        own_peak, peak = sums.peak, peaks.amax(0)
        mass, moment = (parts.sum(0) for parts in rebased(masses, moments, peak - peaks))
        log_prob = label_logits.sum(0) - peak - mass.log()
        if others is not None:  # it becomes the gradient: (1 - p) times the label's row, less the others'
            is_own = ((labels >= 0) & (labels < len(real)))[:, None]
            label_rows = weight.index_select(0, labels.clamp(0, len(weight) - 1))
            others.mul_(-(own_peak - peak).exp() / mass).addcmul_(label_rows, -log_prob.expm1() * is_own)
        ctx.save_for_backward(hidden, weight, labels, peak, mass, moment / mass, others)
        ctx.real_rows, ctx.temperature, ctx.softmax = len(real), packed.temperature, head.softmax
        ctx.set_materialize_grads(False)  # so backward can tell that the loss has no entropy term
        entropy = mass.log() - moment / mass if packed.with_entropy else torch.full_like(mass, torch.nan)
        return log_prob[:, 0], entropy[:, 0]

    @staticmethod
    def backward(  # type: ignore[override]
        ctx: Any, d_log_prob: Tensor | None, d_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, peak, mass, mean, direction = ctx.saved_tensors
        d_label = torch.zeros_like(mass) if d_log_prob is None else d_log_prob[:, None] / ctx.temperature
        if direction is None:
            d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        else:
            d_hidden, d_label = direction * d_label, torch.zeros_like(d_label)
            if d_entropy is None:
                return d_hidden, None, None, None
        rows = operand(hidden)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None  # LoRA freezes it
        if d_weight is not None:
            d_weight[ctx.real_rows :] = 0
        # With p = exp(x) / mass: d log-prob = one-hot - p, and d entropy = -p * (x - its mean).
        tilt = None if d_entropy is None else d_entropy[:, None] / (ctx.temperature * mass)
        slope = -d_label / mass if tilt is None else mean * tilt - d_label / mass
        for chunk in chunks_of(rows, weight[: ctx.real_rows], labels, ctx.temperature, ctx.softmax):
            d_logits = chunk.gradient(peak, slope, tilt, d_label)
            d_hidden += product(d_logits, chunk.weight)
            if d_weight is not None:
                d_weight[chunk.ids] = product(d_logits.T, rows)
        return d_hidden, d_weight, None, None


class LanguageHead(tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    """Takes over the weight of Megatron's output layer, which is None when it is the embedding's."""

    softmax: Softmax | None = None  # a device's fused form

    def __init__(self, stock: tensor_parallel.ColumnParallelLinear, vocab_size: int) -> None:
        config = stock.config
        super().__init__(
            stock.input_size,
            stock.output_size,
            config=config,
            init_method=config.init_method,
            bias=False,
            skip_weight_param_allocation=True,
        )
        self.weight, self.vocab_size = stock.weight, vocab_size

    def forward(self, hidden: Tensor, packed: Packed, tied_weight: Tensor | None) -> Outputs:
        # Each rank's gradient covers its own vocabulary, so both of these sum over TP in backward.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = self.weight if tied_weight is None else tied_weight
        return _LogProbs.apply(hidden[:, 0].index_select(0, packed.scored_rows), weight, packed, self)


class ValueHead(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.sequence_parallel = config.sequence_parallel
        self.score = nn.Parameter(torch.empty(1, config.hidden_size, dtype=config.params_dtype))

    def forward(self, hidden: Tensor, packed: Packed, tied_weight: None) -> Outputs:
        if self.sequence_parallel:
            # Every rank repeats this work, so backward takes a slice and does not sum.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False
            )
        values = hidden[packed.scored_rows, 0].float() @ self.score[0].float()
        return values, torch.zeros_like(values)
