"""Fixes to megatron-core 0.16."""

from collections.abc import Iterable
from typing import Any

from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor, nn


def patch_missing_transformer_engine() -> None:
    """Without Transformer Engine, the router hits a NameError and MLA calls isinstance(x, None)."""
    if not hasattr(moe_utils, "te_general_gemm"):
        moe_utils.te_general_gemm = None
    if not isinstance(multi_latent_attention.TELinear, type):
        multi_latent_attention.HAVE_TE = False


def allow_as_down_projection(linear: type[nn.Module]) -> None:
    """MLA takes only the classes that it lists. `Linear`, which needs ModelOpt, is one that we never use."""
    multi_latent_attention.Linear = linear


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
    """Uniform recompute indexes past the last layer when its group size does not divide the layers."""

    def skip(hidden_states: Tensor, context: None, **unused: Any) -> tuple[Tensor, None]:
        return hidden_states, context

    layers = block.layers
    block._get_layer = lambda index: layers[index] if index < len(layers) else skip
