"""Our modules in the slots of Megatron's transformer layer."""

from typing import Any

from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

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
