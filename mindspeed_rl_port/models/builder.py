"""Build this rank's pipeline chunks of Megatron's GPTModel, and fill them with weights."""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from mindspeed_rl_port.compat import fixes
from mindspeed_rl_port.config.pipeline import layers_of_chunks
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import adapter_shapes, adapter_table
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.models import layers
from mindspeed_rl_port.models.apply_kernels import fuse, runs_grouped
from mindspeed_rl_port.models.architecture import VALUE_HEAD, Shapes
from mindspeed_rl_port.models.clamped_experts import ClampedExperts
from mindspeed_rl_port.models.delta_net import DeltaNet
from mindspeed_rl_port.models.heads import LanguageHead, Outputs, ValueHead
from mindspeed_rl_port.models.lora import add_adapters
from mindspeed_rl_port.models.packed import Packed
from mindspeed_rl_port.models.rotary import Rotary
from mindspeed_rl_port.models.router import Router
from mindspeed_rl_port.models.settings import megatron_config
from mindspeed_rl_port.models.shards import Reader, Shard, fill, local_shards


class PackedGPT(GPTModel):  # type: ignore[misc]
    def _postprocess(
        self, hidden_states: Tensor, packed_seq_params: Packed, **unused: Any
    ) -> Tensor | Outputs:
        if not self.post_process:
            return hidden_states
        tied = self.shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None
        # Called as a module, since that is what makes Megatron wait for an overlapped parameter gather.
        return self.output_layer(hidden_states, packed_seq_params, tied)


def load_model(
    role: RoleConfig, hf: PreTrainedConfig, shapes: Shapes, read: Reader, device: Device, fused: FusedKernels
) -> tuple[list[PackedGPT], list[Shard]]:
    """There is more than one chunk only under a virtual pipeline. The adapters' shards are left unfilled."""
    chunks = build_chunks(role, hf, VALUE_HEAD in shapes, fused)
    whole = torch.nn.ModuleList(chunks)
    _move(whole, device.place)
    shape, targets = shape_of(hf.to_dict()), role.lora.lora_target_modules
    table = shape.tensors() | adapter_table(shape, targets)
    shards = list(
        local_shards(chunks, table, shape, {**shapes, **adapter_shapes(shape, targets, role.lora.lora_r)})
    )
    fixes.mark_split_weights((s.tensor for s in shards if s.cut.count > 1), whole)
    fill([shard for shard in shards if not shard.is_adapter], read)
    return chunks, shards


def _move(model: torch.nn.Module, place: torch.device) -> None:
    """A device may replace the parameters. Their attributes tell Megatron which gradients to sum over TP."""
    attributes = [vars(weight) for weight in model.parameters()]
    for weight, own in zip(model.to(place).parameters(), attributes, strict=True):
        vars(weight).update(own)


def build_chunks(
    role: RoleConfig, hf: PreTrainedConfig, value_head: bool, fused: FusedKernels
) -> list[PackedGPT]:
    """With no values in their weights yet."""
    fixes.install(down_projection=layers.ReplicatedLinear)
    shape = shape_of(hf.to_dict())
    config = megatron_config(role, hf, shape)
    layers_of = layers_of_chunks(role, hf.num_hidden_layers)
    stages, tensor_size = role.layout.pipeline_model_parallel_size, role.layout.tensor_model_parallel_size
    chunks = []
    for number in range(parallel_state.get_pipeline_model_parallel_rank(), len(layers_of), stages):
        specs = [_layer_spec(role, shape, layer) for layer in layers_of[number]]
        chunk = PackedGPT(
            config,
            TransformerBlockSubmodules(layer_specs=specs, layer_norm=getattr(layers, shape.norm_class)),
            vocab_size=-(-hf.vocab_size // tensor_size) * tensor_size,
            max_sequence_length=hf.max_position_embeddings,
            pre_process=number == 0,
            post_process=number == len(layers_of) - 1,
            share_embeddings_and_output_weights=hf.tie_word_embeddings and not value_head,
            position_embedding_type="rope",
            vp_stage=number // stages if len(layers_of) > stages else None,
        )
        if chunk.post_process:
            stock = chunk.output_layer
            chunk.output_layer = ValueHead(config) if value_head else LanguageHead(stock, hf.vocab_size)
        _replace_modules(chunk, hf, shape)
        fuse(chunk, fused)
        if role.has_adapters:
            add_adapters(chunk, shape, role.lora)
        _set_up_recompute(chunk, role)
        chunks.append(chunk)
    for chunk in chunks:
        for layer in chunk.decoder.layers:
            shape.adapt(layer.self_attention, chunk.rotary_pos_emb)
    return chunks


def _layer_spec(role: RoleConfig, shape: Shape, layer: int) -> ModuleSpec:
    experts = shape.experts if shape.has_experts(layer) else None
    spec = get_gpt_layer_local_spec(
        num_experts=experts, moe_grouped_gemm=False, normalization="RMSNorm", **shape.spec_options
    )
    slots = spec.submodules
    slots.input_layernorm = slots.pre_mlp_layernorm = getattr(layers, shape.norm_class)
    for slot, name in {"core_attention": "CoreAttention", **shape.slots()}.items():
        setattr(slots.self_attention.submodules, slot, getattr(layers, name))
    if shape.kinds[layer] == "delta":
        slots.self_attention = ModuleSpec(DeltaNet, params={"sizes": shape.delta})
    elif shape.attention_class:
        slots.self_attention.module = getattr(layers, shape.attention_class)
    if experts:
        fixes.mlp_slots(slots.mlp).router = partial(
            Router,
            renormalise=shape.renormalises,
            place=shape.is_dense[:layer].count(False),
            per_sequence=role.seq_aux or role.moe_router_load_balancing_type == "seq_aux_loss",
        )
    return spec


def _replace_modules(chunk: PackedGPT, hf: PreTrainedConfig, shape: Shape) -> None:
    """Those that Megatron builds by itself, with no slot for ours."""
    chunk.rotary_pos_emb = Rotary(hf, shape)
    if chunk.pre_process and hf.pad_token_id is not None:
        hook = partial(_without_pad_gradient, hf.pad_token_id % hf.vocab_size)
        chunk.embedding.register_forward_hook(hook, with_kwargs=True)
    for layer in chunk.decoder.layers:
        if layer.is_moe_layer:
            layer.register_forward_pre_hook(layer.mlp.router.see_batch, with_kwargs=True)
        if shape.kinds[layer.layer_number - 1] == "window":
            layer.self_attention.core_attention.window = shape.window
        if shape.has_sinks:
            heads = layer.self_attention.num_attention_heads_per_partition
            layer.self_attention.core_attention.sinks = _vector(heads, chunk.config)
        if shape.output_bias:
            _add_bias(layer.self_attention.linear_proj, chunk.config)
            layer.self_attention.linear_proj.skip_bias_add = False
        if shape.clamp:
            _add_bias(layer.mlp.router, chunk.config)
            layer.mlp.experts = ClampedExperts(layer.mlp.experts, shape.clamp)


def _vector(size: int, config: TransformerConfig) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(size, dtype=config.params_dtype))


def _add_bias(module: Any, config: TransformerConfig) -> None:
    """Whole on every rank. Megatron's add_bias_linear would also add the experts', which it cannot split."""
    module.bias = _vector(len(module.weight), config)
    module.bias.sequence_parallel = config.sequence_parallel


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
            if isinstance(module, MLP | ClampedExperts) or runs_grouped(module):  # dense, shared and routed
                module.forward = partial(
                    checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False
                )
