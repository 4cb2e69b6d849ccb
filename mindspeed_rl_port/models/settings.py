"""A role and an architecture as Megatron's TransformerConfig."""

from typing import Any

import torch
from megatron.core import transformer
from transformers import PreTrainedConfig

from mindspeed_rl_port.config.groups import parallel_sizes
from mindspeed_rl_port.config.pipeline import layers_per_chunk
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.models.rotary import frequencies_and_magnitude


def training_dtype(role: RoleConfig) -> torch.dtype:
    return torch.bfloat16 if role.bf16 else torch.float32


def megatron_config(role: RoleConfig, hf: PreTrainedConfig, shape: Shape) -> transformer.TransformerConfig:
    settings = _architecture(hf, shape) | parallel_sizes(role, shape.layers) | _pipeline(role, shape.layers)
    if not shape.experts:
        settings |= {"expert_model_parallel_size": 1, "expert_tensor_parallel_size": None}
    config = getattr(transformer, shape.config_class)(**settings | _training(role) | shape.settings())
    if shape.partial_rotary:  # YaRN lengthens only the channels that turn, so no softmax scale can do it
        config.rotary_magnitude = frequencies_and_magnitude(hf, shape)[1]
    return config


def _architecture(hf: PreTrainedConfig, shape: Shape) -> dict[str, Any]:
    return {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": shape.stated_ffn,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": shape.rotary_dim,
        "softmax_scale": shape.softmax_scale(frequencies_and_magnitude(hf, shape)[1]),
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
    }


def _pipeline(role: RoleConfig, num_layers: int) -> dict[str, Any]:
    if role.layout.pipeline_model_parallel_size == 1:
        return {}
    chunks = [["decoder"] * size for size in layers_per_chunk(role, num_layers)]
    chunks[0].insert(0, "embedding")
    chunks[-1].append("loss")
    interleaved = len(chunks) > role.layout.pipeline_model_parallel_size
    return {
        "pipeline_model_parallel_layout": chunks,
        "variable_seq_lengths": True,
        # Batched, an interleaved pipeline swaps two messages to one peer at PP 2 and hangs at PP 4.
        "batch_p2p_comm": not interleaved,
        "overlap_p2p_comm": interleaved,
    }


def _training(role: RoleConfig) -> dict[str, Any]:
    layout, granularity = role.layout, role.layout.recompute_granularity
    # Only a role that is not trained can get here with some of the three missing.
    full = granularity == "full" and layout.recompute_method and layout.recompute_num_layers
    return {
        "bf16": role.bf16,
        "params_dtype": training_dtype(role),
        "pipeline_dtype": training_dtype(role),
        "transformer_impl": "local",  # a device's fused operations go in after the model is built
        "perform_initialization": False,
        "sequence_parallel": layout.sequence_parallel,
        "attention_dropout": 0.0,
        "hidden_dropout": role.hidden_dropout,
        "recompute_granularity": granularity if full or granularity == "selective" else None,
        "recompute_method": layout.recompute_method if full else None,
        "recompute_num_layers": layout.recompute_num_layers if full else None,
        # With this, Megatron sums gradients and scales nothing. Our losses come already weighted.
        "calculate_per_token_loss": True,
        # The only dispatcher that takes variable lengths. Megatron asks for it in dense models too.
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_dtype": "fp32",
        "moe_aux_loss_coeff": role.moe_aux_loss_coeff,
    }
