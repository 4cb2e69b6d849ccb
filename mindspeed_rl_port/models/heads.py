"""The heads. Each returns [2, local outputs]: a log-prob and an entropy, or a value and zero."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mindspeed_rl_port.models.packed import Packed

CHUNK_LOGITS = 1 << 24  # elements alive at once, so 64 MiB in fp32
ACCELERATOR_CHUNK_LOGITS = 1 << 27  # each chunk also costs a pass over the whole weight gradient
MIN_CHUNK_ROWS = 256  # below this the matrix product is bound by reading the weight


def _chunks(hidden: Tensor, weight: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    if len(weight) == 0:  # this rank's vocabulary is all padding
        return
    size = max((CHUNK_LOGITS if hidden.is_cpu else ACCELERATOR_CHUNK_LOGITS) // len(weight), MIN_CHUNK_ROWS)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        yield rows, (hidden[rows] @ weight.T).float().div_(temperature)


class _LogProbs(torch.autograd.Function):
    """Logits exist a chunk of rows at a time, for this rank's vocabulary, and are recomputed in backward.

    It returns one weight gradient even for no rows, since Megatron's overlapped reduction counts them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        vocab_size: int,
        temperature: float,
        group: Any,
    ) -> Tensor:
        first_id = group.rank() * len(weight)
        real = weight[: max(vocab_size - first_id, 0)]
        owned = (labels >= first_id) & (labels < first_id + len(real))
        columns = torch.where(owned, labels - first_id, 0).unsqueeze(1)
        local = hidden.new_zeros((3, len(hidden)), dtype=torch.float32)
        local_lse, local_mean, label_logit = local
        local_lse.fill_(-torch.inf)
        for rows, logits in _chunks(hidden, real, temperature):
            label_logit[rows] = logits.gather(1, columns[rows]).squeeze(1) * owned[rows]
            peak = logits.amax(1)
            masses = logits.sub_(peak.unsqueeze(1)).exp()
            total = masses.sum(1)
            local_lse[rows] = peak + total.log()
            local_mean[rows] = peak + masses.mul_(logits).sum(1) / total

        shards = local.new_empty((group.size(), *local.shape))
        dist.all_gather_into_tensor(shards.flatten(0, 1), local, group=group)
        lse = shards[:, 0].logsumexp(0)
        mean_logit = ((shards[:, 0] - lse).exp() * shards[:, 1]).sum(0)
        ctx.save_for_backward(hidden, weight, columns, owned, lse, mean_logit)
        ctx.real_rows, ctx.temperature = len(real), temperature
        return torch.stack([shards[:, 2].sum(0) - lse, lse - mean_logit])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden, weight, columns, owned, lse, mean_logit = ctx.saved_tensors
        real = weight[: ctx.real_rows]
        d_log_prob, d_entropy = (grad / ctx.temperature).unsqueeze(2)
        d_hidden, d_weight = torch.zeros_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows, logits in _chunks(hidden, real, ctx.temperature):
            probs = (logits - lse[rows, None]).exp_()
            # d log-prob = one-hot - p, and d entropy = -p * (logit - mean logit).
            d_logits = (
                logits.sub_(mean_logit[rows, None]).mul_(-d_entropy[rows]).sub_(d_log_prob[rows]).mul_(probs)
            )
            d_logits = d_logits.scatter_add_(1, columns[rows], d_log_prob[rows] * owned[rows, None]).to(
                hidden.dtype
            )
            d_hidden[rows] = d_logits @ real
            d_weight[: ctx.real_rows] += d_logits.T @ hidden[rows]
        return d_hidden, d_weight, None, None, None, None


class LanguageHead(tensor_parallel.ColumnParallelLinear):  # type: ignore[misc]
    """Takes over the weight of Megatron's output layer, which is None when it is the embedding's."""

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

    def forward(self, hidden: Tensor, packed: Packed, tied_weight: Tensor | None) -> Tensor:
        # Each rank's gradient covers its own vocabulary, so both of these sum over TP in backward.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        weight = self.weight if tied_weight is None else tied_weight
        outputs: Tensor = _LogProbs.apply(
            hidden[packed.scored_rows, 0],
            weight,
            packed.labels,
            self.vocab_size,
            packed.temperature,
            self.tp_group,
        )
        return outputs


class ValueHead(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.sequence_parallel = config.sequence_parallel
        self.score = nn.Parameter(torch.empty(1, config.hidden_size, dtype=config.params_dtype))

    def forward(self, hidden: Tensor, packed: Packed, tied_weight: None) -> Tensor:
        if self.sequence_parallel:
            # Every rank repeats this work, so backward takes a slice and does not sum.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False
            )
        values = hidden[packed.scored_rows, 0].float() @ self.score[0].float()
        return torch.stack([values, torch.zeros_like(values)])
