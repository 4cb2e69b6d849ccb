"""Copy tokens to their experts and sum the results, in fp32 and in a fixed order.

Megatron adds the copies up with atomic operations in the model's dtype, forward and backward. In bf16 that
rounds once for each expert, in an order that an accelerator changes from pass to pass.
"""

from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor


def install() -> None:
    token_dispatcher.permute, token_dispatcher.unpermute = _permute, _unpermute


def _permute(tokens: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Megatron works out the order, for which one channel will do."""
    _, probs, sources, *others = moe_utils.permute(tokens.detach()[:, :1], *args, **kwargs)
    return _Copy.apply(tokens, sources), probs, sources, *others


def _unpermute(copies: Tensor, sources: Tensor, restore_shape: torch.Size, **unused: Any) -> Any:
    return _Sum.apply(copies, sources, restore_shape[0])


def _summed(copies: Tensor, sources: Tensor, tokens: int) -> Tensor:
    """Every token has as many copies as any other. torch sums a dimension in fp32, and rounds once."""
    by_token = sources.float().argsort(stable=True)  # Ascend sorts integers on its slow cores
    return copies.index_select(0, by_token).unflatten(0, (tokens, len(sources) // max(tokens, 1))).sum(1)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor) -> Tensor:
        ctx.sources, ctx.tokens = sources, len(tokens)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _summed(grad, ctx.sources, ctx.tokens), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, sources: Tensor, tokens: int) -> Tensor:
        ctx.sources = sources
        return _summed(copies, sources, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad.index_select(0, ctx.sources), None, None
