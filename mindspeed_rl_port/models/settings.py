"""A role and an architecture as Megatron's TransformerConfig."""

from typing import Any

import torch
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from transformers import PreTrainedConfig

from mindspeed_rl_port.config.pipeline import layers_per_chunk
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.models.families import FAMILIES
from mindspeed_rl_port.models.rotary import head_size, softmax_scale


def training_dtype(role: RoleConfig) -> torch.dtype:
    return torch.bfloat16 if role.bf16 else torch.float32


def parallel_sizes(role: RoleConfig, num_layers: int) -> dict[str, Any]:
    """Arguments of Megatron's process-wide parallel state. Roles with equal ones can share a process."""
    rounds = len(layers_per_chunk(role, num_layers)) // role.layout.pipeline_model_parallel_size
    tensor, expert = role.layout.tensor_model_parallel_size, role.layout.expert_model_parallel_size
    return {
        "tensor_model_parallel_size": tensor,
        "pipeline_model_parallel_size": role.layout.pipeline_model_parallel_size,
        "virtual_pipeline_model_parallel_size": rounds if rounds > 1 else None,
        "context_parallel_size": role.layout.context_parallel_size,
        "hierarchical_context_parallel_sizes": [role.layout.ulysses_size, role.layout.ring_size],
        "expert_model_parallel_size": expert * tensor if role.layout.moe_tp_extend_ep else expert,
        "expert_tensor_parallel_size": 1 if role.layout.moe_tp_extend_ep else tensor,
    }


def megatron_config(role: RoleConfig, hf: PreTrainedConfig) -> TransformerConfig:
    settings = {
        **_architecture(hf),
        **parallel_sizes(role, hf.num_hidden_layers),
        **_pipeline(role, hf.num_hidden_layers),
        **_training(role),
        **FAMILIES[hf.model_type].settings(hf),
    }
    if "num_moe_experts" not in settings:
        settings |= {"expert_model_parallel_size": 1, "expert_tensor_parallel_size": None}
    if settings.get("multi_latent_attention"):
        return MLATransformerConfig(**settings, rope_type="rope")
    return TransformerConfig(**settings)


def _architecture(hf: PreTrainedConfig) -> dict[str, Any]:
    return {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": head_size(hf),
        "softmax_scale": softmax_scale(hf),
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
    # Only a role that is not trained can get here with some of the three missing.
    full = (
        role.layout.recompute_granularity == "full"
        and role.layout.recompute_method
        and role.layout.recompute_num_layers
    )
    return {
        "bf16": role.bf16,
        "params_dtype": training_dtype(role),
        "pipeline_dtype": training_dtype(role),
        "transformer_impl": "local",  # a device's fused operations go in after the model is built
        "perform_initialization": False,
        "sequence_parallel": role.layout.sequence_parallel,
        "attention_dropout": 0.0,
        "hidden_dropout": role.hidden_dropout,
        "recompute_granularity": role.layout.recompute_granularity
        if full or role.layout.recompute_granularity == "selective"
        else None,
        "recompute_method": role.layout.recompute_method if full else None,
        "recompute_num_layers": role.layout.recompute_num_layers if full else None,
        # With this, Megatron sums gradients and scales nothing. Our losses come already weighted.
        "calculate_per_token_loss": True,
        # The only dispatcher that takes variable lengths. Megatron asks for it in dense models too.
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_dtype": "fp32",
        "moe_aux_loss_coeff": role.moe_aux_loss_coeff,
    }
