"""Our modules in the slots of Megatron's transformer layer."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mindspeed_rl_port.devices.kernel import Merge, plain_merge
from mindspeed_rl_port.models.packed import Packed


class RMSNorm(nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class FixedEpsilonNorm(RMSNorm):
    """transformers fixes the epsilon of MLA's two latent norms, whatever rms_norm_eps says."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(config, hidden_size, 1e-6)


class ZeroCentredNorm(nn.Module):
    """Scales by 1 + weight. That sum is taken in fp32, since bf16 would round a small weight away.

    It is no RMSNorm, so that no device's kernel takes its place.
    """

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.zeros(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        """Computed again in the backward pass, which therefore keeps no copy in fp32."""
        return checkpoint(self._in_fp32, hidden, self.weight, use_reentrant=False, preserve_rng_state=False)

    def _in_fp32(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return nn.functional.rms_norm(hidden.float(), weight.shape, 1 + weight.float(), self.eps).to(
            hidden.dtype
        )


class GatedAttention(SelfAttention):  # type: ignore[misc]
    """In transformers' order, where each head's gate follows its query. Megatron's follows all queries."""

    def get_query_key_value_tensors(self, hidden: Tensor, *unused: Any, **others: Any) -> tuple[Tensor, ...]:
        dim, groups = self.hidden_size_per_attention_head, self.num_query_groups_per_partition
        heads = self.linear_qkv(hidden)[0].unflatten(2, (groups, -1, dim))
        pairs, key, value = heads.split([heads.shape[3] - 2, 1, 1], dim=3)
        query, gate = pairs.unflatten(3, (-1, 2)).unbind(4)
        return self.q_layernorm(query).flatten(2, 3), self.k_layernorm(key.squeeze(3)), value.squeeze(3), gate

    def _apply_output_gate(self, output: Tensor, gate: Tensor) -> Tensor:
        """Megatron's is compiled, and keeps its gate in fp32."""
        return output * gate.sigmoid().reshape(output.shape)


class ReplicatedLinear(nn.Linear):
    """For MLA's down-projections. Split by TP, Megatron loses part of the shared RoPE key's gradient."""

    def __init__(self, input_size: int, output_size: int, config: TransformerConfig, **unused: Any) -> None:
        super().__init__(input_size, output_size, bias=False, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return hidden.matmul(self.weight.T), None


class CoreAttention(nn.Module):
    window: int | None = None  # the keys that a query sees, its own included
    sinks: Tensor | None

    def __init__(self, config: TransformerConfig, **unused: Any) -> None:
        super().__init__()
        self.scale: float = config.softmax_scale
        self.merge: Merge = plain_merge
        self.register_parameter("sinks", None)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: None, packed_seq_params: Packed, **unused: Any
    ) -> Tensor:
        """Inputs are [rows, 1, heads, dim], or [rows, heads, dim] from MLA."""
        value_dim, dim = value.shape[-1], max(query.shape[-1], value.shape[-1])
        # Kernels want one head size, and MLA has two. Zeros change no score and no output.
        inputs = (
            nn.functional.pad(x, (0, dim - x.shape[-1])) if x.shape[-1] < dim else x
            for x in (query, key, value)
        )
        query, key, value = (x.flatten(0, -3) for x in inputs)
        output = packed_seq_params.attend(query, key, value, self.sinks, self.window, self.scale, self.merge)
        return output[..., :value_dim].flatten(1).unsqueeze(1)
