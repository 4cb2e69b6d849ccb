"""Attention's backward pass as five bf16 products, which is faster on a CPU with bf16 arithmetic.

It rounds where a GPU's flash attention does. A score is rounded only once its query's lse is taken off,
inside the product, so that the weights that matter lose little. Scores are [keys, queries].
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from mindspeed_rl_port.devices.cpu_attention import CpuFlashKernel, causal_mask
from mindspeed_rl_port.devices.kernel import Gradients, KernelInputs, Spans

TILE_SCORES = 1 << 20  # so that they stay in the cache
CAUSAL_TILE = 128  # queries. A shorter tile computes fewer hidden scores, and takes more calls
LARGEST_LSE = 256  # bf16 holds it to within 0.5. A larger remainder would cost every score its digits


def _tiles(spans: Spans, heads: int) -> Iterator[tuple[int, slice, slice]]:
    """A count of equal blocks that are short, or part of a long one: their query rows and key rows."""
    for count, queries, keys in spans.runs():
        length, reach = (queries.stop - queries.start) // count, (keys.stop - keys.start) // count
        size = max(TILE_SCORES // (heads * min(reach, spans.window or reach)), CAUSAL_TILE // 2)
        size = min(size, CAUSAL_TILE) if spans.causal and length > 2 * CAUSAL_TILE else size
        if length <= size:
            for first in range(0, count, size // length):
                end = min(first + size // length, count)
                yield (
                    end - first,
                    slice(queries.start + first * length, queries.start + end * length),
                    slice(keys.start + first * reach, keys.start + end * reach),
                )
        else:
            run = replace(spans, query_lengths=(length,) * count, key_lengths=(reach,) * count)
            for rows, seen in run.tiles(lambda _, size=size: size):  # type: ignore[misc]
                yield 1, _after(queries.start, rows), _after(keys.start, seen)


def _after(start: int, rows: slice) -> slice:
    return slice(start + rows.start, start + rows.stop)


def _by_kv_head(rows: Tensor, count: int, kv_heads: int) -> Tensor:
    """[count * length, heads, dim] as [count, KV heads, length, the heads of each, dim]."""
    return rows.view(count, len(rows) // count, kv_heads, -1, rows.shape[2]).transpose(1, 2)


def _matrices(rows: Tensor, count: int, kv_heads: int) -> Tensor:
    """One for each block and KV head, with a row for each token and head."""
    return _by_kv_head(rows, count, kv_heads).contiguous().view(count * kv_heads, -1, rows.shape[2])


@functools.lru_cache(8)
def _mask(queries: int, keys: int, window: int | None, heads_each: int) -> Tensor:
    return causal_mask(queries, keys, window).bfloat16().T.repeat_interleave(heads_each, dim=1)


def _hide(scores: Tensor, length: int, window: int | None) -> None:
    """Without a window, only the tile's own keys can be hidden."""
    keys = scores.shape[1] if window else length
    scores[:, -keys:].add_(_mask(length, keys, window, scores.shape[2] // length))


class CpuBf16Kernel(CpuFlashKernel):
    def backward(self, blocks: KernelInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        query, key, value, spans, scale = blocks
        if query.dtype != torch.bfloat16 or lse.abs().max() > LARGEST_LSE:
            return super().backward(blocks, grad, output, lse)
        rounded_lse = lse[..., None].bfloat16()
        # Each row's weights are then off by one factor, which its gradient makes up for.
        grad = grad.float().mul_((rounded_lse - lse[..., None]).exp_()).bfloat16()
        mean = grad.float().mul_(output.float()).sum(2, keepdim=True).bfloat16()
        tiles, d_query = list(_tiles(spans, query.shape[1])), query.new_empty(query.shape)
        share_keys = sum(seen.stop - seen.start for _, _, seen in tiles) > len(key)  # so they sum, in fp32
        d_key, d_value = (torch.zeros(x.shape) if share_keys else x.new_empty(x.shape) for x in (key, value))
        write_keys = Tensor.add_ if share_keys else Tensor.copy_
        for count, rows, seen in tiles:
            batch = count, key.shape[1]
            queries, grads, lses, means, keys, values = (
                _matrices(x, *batch)
                for x in (query[rows], grad[rows], rounded_lse[rows], mean[rows], key[seen], value[seen])
            )
            weights = lses.mT.baddbmm(keys, queries.mT, beta=-1, alpha=scale)
            if spans.causal:
                _hide(weights, (rows.stop - rows.start) // count, spans.window)
            d_scores = means.mT.baddbmm(values, grads.mT, beta=-scale, alpha=scale).mul_(weights.exp_())
            for target, write, result in (
                (_by_kv_head(d_query[rows], *batch), Tensor.copy_, d_scores.mT.bmm(keys)),
                (_by_kv_head(d_key[seen], *batch), write_keys, d_scores.bmm(queries)),
                (_by_kv_head(d_value[seen], *batch), write_keys, weights.bmm(grads)),
            ):
                write(target, result.view(target.shape))
        return d_query, d_key, d_value
