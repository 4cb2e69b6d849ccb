"""The gated delta net, in the attention slot of Megatron's transformer layer.

TP splits the heads. CP trades a rank's share of the rows for a share of its heads, whatever the algorithm
that the attention layers use. Megatron's own layer takes no packing in 0.16, and no forest in any version.
"""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from mindspeed_rl_port.attention.delta import by_rank, delta_order, exchange, through_forest
from mindspeed_rl_port.devices.delta_kernel import DeltaKernel, as_heads
from mindspeed_rl_port.devices.delta_rule import rows_or_zeros
from mindspeed_rl_port.families.delta import DeltaSizes
from mindspeed_rl_port.models.packed import Packed


class DeltaNet(nn.Module):
    def __init__(self, config: TransformerConfig, sizes: DeltaSizes, **unused: Any) -> None:
        super().__init__()
        self.eps, self.kernel = config.layernorm_epsilon, DeltaKernel()
        self.group = parallel_state.get_context_parallel_group()
        self.sizes = local = sizes.share(config.tensor_model_parallel_size)
        self.exchanged = local.share(self.group.size())
        common = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": True}
        outputs = sizes.conv_channels + sizes.value_channels + 2 * sizes.value_heads
        self.in_proj = tensor_parallel.ColumnParallelLinear(config.hidden_size, outputs, **common)
        self.out_proj = tensor_parallel.RowParallelLinear(
            sizes.value_channels, config.hidden_size, input_is_parallel=True, **common
        )

        taps = torch.empty(local.conv_channels, 1, local.conv_width, dtype=config.params_dtype)
        self.conv_weight = nn.Parameter(taps)
        # In fp32 at any precision, as checkpoints hold them. A decay's error grows with every token.
        self.A_log, self.dt_bias, self.norm_weight = (
            nn.Parameter(torch.empty(size, dtype=torch.float32))
            for size in (local.value_heads, local.value_heads, local.value_dim)
        )

    def forward(self, hidden: Tensor, packed_seq_params: Packed, **unused: Any) -> tuple[Tensor, None]:
        """`hidden` is [rows, 1, hidden size]."""
        query, key, value, gate, strength, step = self._split(self.in_proj(hidden)[0].squeeze(1))
        outgoing = [*self._for_convolution(query, key, value), *map(self._by_rank, (strength, step))]
        incoming = exchange(torch.cat(outgoing, dim=2), self.group)
        mixed = self._mix(incoming.flatten(0, 1), packed_seq_params)
        returned = exchange(mixed.unflatten(0, (self.group.size(), -1)), self.group)
        output = returned.transpose(0, 1).flatten(1, 2)[:, : self.sizes.value_heads]
        # All heads share the norm's weight, so its gradient is summed over TP.
        weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.norm_weight)
        # A view of the gate would keep the whole projection for the backward pass.
        gate = gate.clone(memory_format=torch.contiguous_format)
        return self.out_proj(self.kernel.gated_norm(output, gate, weight, self.eps).flatten(1).unsqueeze(1))

    def _split(self, projected: Tensor) -> list[Tensor]:
        """Queries, keys, values, gates, strengths and steps, each [rows, heads, dim]."""
        sizes = self.sizes
        rounds, keys = sizes.key_heads if sizes.by_key_head else 1, sizes.key_heads * sizes.key_dim
        widths = [keys // rounds] * 2 + [sizes.value_channels // rounds] * 2
        wide, narrow = projected.split([sum(widths) * rounds, 2 * sizes.value_heads], dim=1)
        parts = (
            *wide.unflatten(1, (rounds, -1)).split(widths, 2),
            *narrow.unflatten(1, (rounds, -1)).chunk(2, 2),
        )
        dims = [sizes.key_dim] * 2 + [sizes.value_dim] * 2 + [1, 1]
        return [part.reshape(len(projected), -1, dim) for part, dim in zip(parts, dims, strict=True)]

    def _by_rank(self, heads: Tensor, are_keys: bool = False) -> Tensor:
        return by_rank(heads, self.sizes, self.group.size(), are_keys)

    def _for_convolution(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [self._by_rank(query, are_keys=True), self._by_rank(key, are_keys=True), self._by_rank(value)]

    def _mix(self, rows: Tensor, packed: Packed) -> Tensor:
        """All ranks' rows, for this rank's heads."""
        own, rank = self.exchanged, self.group.rank()
        order = packed.delta_order = packed.delta_order or delta_order(packed.layout, own, rows.device)
        # The weights are cut as the channels that they act on are.
        taps = self._for_convolution(*as_heads(self.conv_weight.squeeze(1).T, self.sizes))
        rate, bias = (self._by_rank(x.view(1, -1, 1))[rank] for x in (self.A_log, self.dt_bias))

        parts = rows.split([own.conv_channels, own.value_heads, own.value_heads], dim=1)
        channels, strength, step = (rows_or_zeros(part, order.sources) for part in parts)
        convolved = self.kernel.convolution(channels, torch.cat(taps, dim=2)[rank].T)
        log_decay = -rate.exp() * nn.functional.softplus(step.float() + bias)
        inputs = *as_heads(convolved, own), log_decay * order.is_token, strength.sigmoid() * order.is_token
        return through_forest(self.kernel, order.levels, *inputs).index_select(0, order.places)
