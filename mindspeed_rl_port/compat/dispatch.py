"""Copy tokens to their experts and sum the results, in fp32 and in a fixed order.

Megatron adds the copies up with atomic operations in the model's dtype, forward and backward. In bf16 that
rounds once for each expert, in an order that an accelerator changes from pass to pass. It also waits for the
device to learn the copies' order, and regroups them in as many pieces as the model has experts.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor

from mindspeed_rl_port.compat.replacing import replacing

SumRows = Callable[[Tensor, Tensor], Tensor]


def plain_sum_rows(copies: Tensor, places: Tensor) -> Tensor:
    """torch sums a dimension in fp32, and rounds once."""
    return copies.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)


class _Order(NamedTuple):
    sources: Tensor  # [copy] its token
    places: Tensor  # [token, choice] its copy. Every token has as many as any other
    sum_rows: SumRows


def install() -> None:
    token_dispatcher.permute, token_dispatcher.unpermute = _permute, _unpermute
    token_dispatcher.sort_chunks_by_idxs = _sort_chunks


def sum_with(sum_rows: SumRows, dispatcher: Any) -> None:
    """Other layers and models are not affected."""
    with_ours = functools.partial(_permute, sum_rows=sum_rows)
    stock = dispatcher.dispatch_preprocess

    def preprocess(*args: Any, **kwargs: Any) -> Any:
        with replacing(token_dispatcher, permute=with_ours):
            return stock(*args, **kwargs)

    dispatcher.dispatch_preprocess = preprocess


def _permute(
    tokens: Tensor,
    chosen: Tensor,
    probs: Tensor,
    num_out_tokens: int,
    sum_rows: SumRows = plain_sum_rows,
    **unused: Any,
) -> tuple[Any, ...]:
    # Ascend sorts integers on its slow cores.
    by_expert = chosen.T.to(torch.float16, memory_format=torch.contiguous_format).flatten()
    picks = by_expert.argsort(descending=True, stable=True)[:num_out_tokens]
    sources = picks % max(len(tokens), 1)
    places = sources.float().argsort(stable=True).view(len(tokens), num_out_tokens // max(len(tokens), 1))
    order = _Order(sources, places, sum_rows)
    return _Copy.apply(tokens, order), probs.T.flatten().index_select(0, picks), order, *_unused_results()


@functools.cache
def _unused_results() -> list[None]:
    """Later versions return more, for FP8's padding."""
    one = torch.ones(1, 1, device="cpu")
    return [None] * (len(moe_utils.permute(one, one.bool(), num_out_tokens=1)) - 3)


def _unpermute(copies: Tensor, order: _Order, **unused: Any) -> Any:
    return _Sum.apply(copies, order)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: _Order) -> Tensor:
        ctx.order = order
        return tokens.index_select(0, order.sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.order.sum_rows(grad, ctx.order.places), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, order: _Order) -> Tensor:
        ctx.sources = order.sources
        return order.sum_rows(copies, order.places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad.index_select(0, ctx.sources), None


def _sort_chunks(
    rows: Tensor, sizes: Tensor, order: Tensor, probs: Tensor | None = None, **unused: Any
) -> tuple[Tensor, Tensor | None]:
    """Puts runs of rows into another order. Their sizes and that order are on the host."""
    lengths, chunks = sizes.numpy(), order.numpy()
    if (np.diff(chunks) > 0).all():  # one rank holds all experts
        return rows, probs

    def sources(lengths: Any, chunks: Any) -> Any:
        moves = np.cumsum(lengths)[chunks] - np.cumsum(lengths[chunks])
        return np.repeat(moves, lengths[chunks]) + np.arange(len(rows))

    both_ways = np.stack([sources(lengths, chunks), sources(lengths[chunks], chunks.argsort())])
    there, back = torch.from_numpy(both_ways).to(rows.device, non_blocking=True)
    return _Reorder.apply(rows, there, back), None if probs is None else _Reorder.apply(probs, there, back)


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: Tensor, back: Tensor) -> Tensor:
        ctx.back = back
        return rows.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad.index_select(0, ctx.back), None, None
