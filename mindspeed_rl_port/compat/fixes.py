"""Fixes to megatron-core. Each holds for 0.16 and 0.21, unless it names one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.optimizer import clip_grads
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import TransformerConfig, attention, multi_latent_attention
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.utils import local_multi_tensor_l2_norm
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from mindspeed_rl_port.compat.replacing import replacing


def install(down_projection: type[nn.Module]) -> None:
    """Before a model is built."""
    # Without Transformer Engine, the router hits a NameError (0.16) and MLA calls isinstance(x, None).
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None
    if not isinstance(multi_latent_attention.TELinear, type):
        multi_latent_attention.HAVE_TE = False
    if getattr(multi_latent_attention, "QuantizedTensor", object) is None:  # 0.21
        multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
    # Its stand-in for the fused gradient norm also waits for the device once per parameter.
    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl = _l2_norm
    # MLA takes only the classes that it lists. `Linear`, which needs ModelOpt, is one that we never use.
    multi_latent_attention.Linear = down_projection
    # 0.21: with no query rank, MLA swaps in a linear that needs Transformer Engine and adds a norm.
    multi_latent_attention.QKNormConfigResolver = lambda _, slots: SimpleNamespace(resolve=vars(slots).copy)
    # Its plain attention has no way to take YaRN's magnitude, or a device's kernel, from us.
    attention.apply_rotary_pos_emb = multi_latent_attention.apply_rotary_pos_emb = _apply_rotary


def _l2_norm(chunk_size: int, flag: Tensor, lists: list[list[Tensor]], *unused: Any) -> tuple[Tensor, None]:
    # A CPU sums a tensor's squares in one fp32 run, which over an embedding loses several digits.
    pieces = [
        part for whole in lists[0] for part in (whole.view(-1).split(1 << 18) if whole.is_cpu else [whole])
    ]
    return nn.utils.get_total_norm(pieces).reshape(1), None


def rotate_with(rotate: Callable[[Tensor, Tensor, Tensor], Tensor], config: TransformerConfig) -> None:
    """Megatron's only fused RoPE is Transformer Engine's. Models with another config are not affected."""
    config.fused_rotate = rotate


def _apply_rotary(x: Tensor, angles: Tensor, config: Any, mscale: float = 1.0, **others: Any) -> Any:
    mscale = getattr(config, "rotary_magnitude", mscale)
    if not hasattr(config, "fused_rotate"):
        return rope_utils.apply_rotary_pos_emb(x, angles, config=config, mscale=mscale, **others)
    if (turned := angles.shape[-1]) < x.shape[-1]:  # the kernels turn whole heads
        first = _apply_rotary(x[..., :turned].contiguous(), angles, config, mscale)
        return torch.cat([first, x[..., turned:]], dim=-1)
    if getattr(config, "rotates_neighbours", False):  # the kernels pair a channel with one in the other half
        x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)
    if not hasattr(angles, "cos_and_sin"):  # every layer is handed the same angles
        table = angles.view(len(x), 1, 1, -1)
        angles.cos_and_sin = table.cos().to(x.dtype), table.sin().to(x.dtype)  # type: ignore[attr-defined]
    rows = x.reshape(len(x), 1, *x.shape[-2:])
    rotated = config.fused_rotate(rows, *vars(angles)["cos_and_sin"]).view(x.shape)
    return rotated if mscale == 1 else rotated * mscale


def accumulate_with(add_product: Callable[[Tensor, Tensor, Tensor], Any], linear: Any) -> None:
    """Megatron can add a weight's gradient to its fp32 buffer in the product itself, but only with Apex."""
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_product)
    linear.gradient_accumulation_fusion = True


def report_accumulated(model: nn.Module) -> None:
    """Once data parallelism wraps the model. Its overlapped reduction insists on a gradient for each weight.

    Under swapped or recomputed activations, a layer that has added its own gets a bare copy of its weight
    back, and so returns none.
    """

    def stand_in(weight: Any, grads: tuple[Tensor | None, ...]) -> None:
        if grads[0] is None:
            weight.grad, weight.grad_added_to_main_grad = weight.detach(), True

    for linear in model.modules():
        weight: Any = getattr(linear, "weight", None)
        if getattr(linear, "gradient_accumulation_fusion", False) and hasattr(weight, "main_grad"):
            get_gradient_edge(weight).node.register_prehook(partial(stand_in, weight))


@contextmanager
def experts_in_order(model: nn.Module) -> Iterator[None]:
    """Data parallelism fills its buffers last parameter first. Built inside this, it has expert 0 first."""
    with ExitStack() as undo:
        for experts in [module for name, module in model.named_modules() if name.endswith(".local_experts")]:
            undo.enter_context(replacing(experts, _modules=dict(reversed(experts._modules.items()))))
        yield


def mlp_slots(mlp_spec: Any) -> Any:
    """0.16 describes an MLP by a ModuleSpec, and 0.21 by a partial."""
    return mlp_spec.keywords["submodules"] if isinstance(mlp_spec, partial) else mlp_spec.submodules


def expert_norm_group() -> Any:
    """The group that sums the experts' gradient norm. 0.21 has a second one of the same ranks for that."""
    get = parallel_state.get_expert_tensor_model_pipeline_parallel_group
    return get(with_egtp_remat=True) if "with_egtp_remat" in signature(get).parameters else get()


def mark_split_weights(split_tensors: Iterable[Tensor], model: nn.Module) -> None:
    """Set the flags that gradient reduction and the gradient norm go by.

    Megatron sets `tensor_model_parallel` only while it draws random weights, which we skip, so the norm
    would count one shard of each weight. And it gives experts their own data-parallel group only when
    EP > 1, though they need it whenever their TP size differs from the model's. In that case its norm
    also takes an expert on a TP rank above 0 for a copy.
    """
    for tensor in split_tensors:
        tensor.tensor_model_parallel = True  # type: ignore[attr-defined]
    for name, parameter in model.named_parameters():
        if ".local_experts." in name:
            parameter.allreduce, parameter.tensor_model_parallel = False, True  # type: ignore[attr-defined]


def allow_short_recompute_group(block: TransformerBlock) -> None:
    """0.16: uniform recompute indexes past the last layer when its group size does not divide the layers."""

    def skip(hidden_states: Tensor, context: None, **unused: Any) -> tuple[Tensor, None]:
        return hidden_states, context

    layers = block.layers
    block._get_layer = lambda index: layers[index] if index < len(layers) else skip
