"""Build this rank's pipeline chunks of Megatron's GPTModel, and fill them from a source."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import MLATransformerConfig, ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from mindspeed_rl_port.compat import fixes
from mindspeed_rl_port.config.pipeline import layers_per_chunk
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.devices.kernel_check import check_fused
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.models import dispatch
from mindspeed_rl_port.models.apply_kernels import fuse, runs_grouped
from mindspeed_rl_port.models.families import FAMILIES
from mindspeed_rl_port.models.heads import LanguageHead, Outputs, ValueHead
from mindspeed_rl_port.models.layers import CoreAttention, LatentNorm, ReplicatedLinear, RMSNorm
from mindspeed_rl_port.models.packed import Packed
from mindspeed_rl_port.models.rotary import Rotary
from mindspeed_rl_port.models.router import Router
from mindspeed_rl_port.models.settings import megatron_config, training_dtype
from mindspeed_rl_port.models.shards import Shard, local_shards
from mindspeed_rl_port.weights.source import WeightSource


class PackedGPT(GPTModel):  # type: ignore[misc]
    def _postprocess(
        self, hidden_states: Tensor, packed_seq_params: Packed, **unused: Any
    ) -> Tensor | Outputs:
        if not self.post_process:
            return hidden_states
        tied = self.shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None
        # Called as a module, since that is what makes Megatron wait for an overlapped parameter gather.
        outputs: Outputs = self.output_layer(hidden_states, packed_seq_params, tied)
        return outputs


@dataclass(frozen=True)
class Model:
    chunks: Sequence[PackedGPT]  # more than one under virtual pipelines
    shards: Sequence[Shard]


def load_model(role: RoleConfig, source: WeightSource, device: Device) -> Model:
    fused = device.fused(role)
    check_fused(fused, device.place, training_dtype(role))
    chunks = build_chunks(role, source.config, source.has_value_head, fused)
    _move(torch.nn.ModuleList(chunks), device.place)
    shards = list(local_shards(chunks, source.config, source.shapes))
    fixes.mark_split_weights((s.tensor for s in shards if s.cut.count > 1), torch.nn.ModuleList(chunks))
    read = source.reader()
    for shard in shards:
        shard.cut.fill(shard.tensor.detach(), shard.index, read)
    return Model(chunks, shards)


def _move(model: torch.nn.Module, place: torch.device) -> None:
    """A device may replace the parameters. Their attributes tell Megatron which gradients to sum over TP."""
    attributes = [vars(weight) for weight in model.parameters()]
    for weight, own in zip(model.to(place).parameters(), attributes, strict=True):
        vars(weight).update(own)


def build_chunks(
    role: RoleConfig, hf: PreTrainedConfig, value_head: bool, fused: FusedKernels
) -> list[PackedGPT]:
    """With no values in their weights yet."""
    fixes.patch_missing_transformer_engine()
    fixes.keep_latent_attention_slots()
    fixes.allow_as_down_projection(ReplicatedLinear)
    dispatch.install()
    config = megatron_config(role, hf)
    sizes = layers_per_chunk(role, hf.num_hidden_layers)
    stages, tensor_size = role.layout.pipeline_model_parallel_size, role.layout.tensor_model_parallel_size
    chunks = []
    for number in range(parallel_state.get_pipeline_model_parallel_rank(), len(sizes), stages):
        layers = range(sum(sizes[:number]), sum(sizes[: number + 1]))
        specs = [_layer_spec(config, role, hf, layer) for layer in layers]
        chunk = PackedGPT(
            config,
            TransformerBlockSubmodules(layer_specs=specs, layer_norm=RMSNorm),
            vocab_size=-(-hf.vocab_size // tensor_size) * tensor_size,
            max_sequence_length=hf.max_position_embeddings,
            pre_process=number == 0,
            post_process=number == len(sizes) - 1,
            share_embeddings_and_output_weights=hf.tie_word_embeddings and not value_head,
            position_embedding_type="rope",
            vp_stage=number // stages if len(sizes) > stages else None,
        )
        if chunk.post_process:
            chunk.output_layer = (
                ValueHead(config) if value_head else LanguageHead(chunk.output_layer, hf.vocab_size)
            )
        _replace_modules(chunk, hf)
        fuse(chunk.decoder, fused)
        _set_up_recompute(chunk, role)
        chunks.append(chunk)
    if config.multi_latent_attention:
        config.rope_type = "yarn"  # only then does MLA take a magnitude from its rotary module, now ours
    return chunks


def _layer_spec(config: TransformerConfig, role: RoleConfig, hf: PreTrainedConfig, layer: int) -> ModuleSpec:
    has_experts = FAMILIES[hf.model_type].has_experts(hf, layer)
    spec = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts if has_experts else None,
        multi_latent_attention=config.multi_latent_attention,
        moe_grouped_gemm=False,
        normalization="RMSNorm",
    )
    slots, attention = spec.submodules, spec.submodules.self_attention.submodules
    slots.input_layernorm = slots.pre_mlp_layernorm = RMSNorm
    attention.core_attention = CoreAttention
    if config.multi_latent_attention:
        attention.q_layernorm = attention.kv_layernorm = LatentNorm
        attention.linear_q_down_proj = attention.linear_kv_down_proj = ReplicatedLinear
    elif config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    if has_experts:
        fixes.mlp_slots(slots.mlp).router = partial(
            Router,
            renormalise=hf.norm_topk_prob,
            per_sequence=role.seq_aux or role.moe_router_load_balancing_type == "seq_aux_loss",
        )
    return spec


def _replace_modules(chunk: PackedGPT, hf: PreTrainedConfig) -> None:
    """Those that Megatron builds by itself, with no slot for ours."""
    config = chunk.config
    chunk.rotary_pos_emb = Rotary(hf)
    if chunk.pre_process and hf.pad_token_id is not None:
        hook = partial(_without_pad_gradient, hf.pad_token_id % hf.vocab_size)
        chunk.embedding.register_forward_hook(hook, with_kwargs=True)
    for layer in chunk.decoder.layers:
        attention = layer.self_attention
        if isinstance(config, MLATransformerConfig):
            attention.rotary_pos_emb = chunk.rotary_pos_emb
        if layer.is_moe_layer:
            layer.register_forward_pre_hook(layer.mlp.router.see_batch, with_kwargs=True)


def _without_pad_gradient(
    pad_id: int, embedding: Any, args: Any, kwargs: dict[str, Any], hidden: Tensor
) -> Tensor:
    """As in transformers, looking up the pad token sends no gradient to its row."""
    tokens = kwargs["input_ids"].T
    if embedding.config.sequence_parallel:
        tokens = tokens.split(len(hidden))[parallel_state.get_tensor_model_parallel_rank()]
    return torch.where((tokens == pad_id).unsqueeze(2), hidden.detach(), hidden)


def _set_up_recompute(chunk: PackedGPT, role: RoleConfig) -> None:
    fixes.allow_short_recompute_group(chunk.decoder)
    if role.layout.recompute_activation_function:
        for module in chunk.modules():
            if isinstance(module, MLP) or runs_grouped(module):  # dense, shared and routed experts alike
                module.forward = partial(
                    checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False
                )
