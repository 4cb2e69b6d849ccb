"""Block attention on a CPU."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mindspeed_rl_port.devices.kernel import WINDOW_TILE, Gradients, KernelInputs, Spans, visible

TILE_SCORES = 1 << 20  # so that they stay in the cache
CAUSAL_TILE = 128  # queries. A shorter tile computes fewer hidden scores, and takes more calls


def _batched(rows: Tensor, count: int) -> Tensor:
    """[count * length, heads, ...] as [count, heads, length, ...]."""
    return rows.unflatten(0, (count, -1)).transpose(1, 2)


@functools.lru_cache(8)
def _band(queries: int, keys: int, window: int) -> Tensor:
    return torch.where(visible(queries, keys, window, torch.device("cpu")), 0.0, -torch.inf)


def _calls(spans: Spans) -> Iterator[tuple[int, slice, slice, dict[str, Any]]]:
    """A count of equal blocks, their query rows and key rows, and the arguments that say what each sees."""
    if not spans.window:
        yield from ((*run, {"is_causal": spans.causal}) for run in spans.runs())
        return
    for queries, keys in spans.tiles(lambda reach: WINDOW_TILE):
        mask = _band(queries.stop - queries.start, keys.stop - keys.start, spans.window)
        yield 1, queries, keys, {"is_causal": False, "attn_mask": mask}


class CpuFlashKernel:
    """torch's CPU flash attention has no variable-length form, so it runs once per run of equal blocks.

    It has no window either, so under one it runs once per tile, on the keys that the tile can see.
    It runs in fp32, since on small blocks its bf16 form is several times slower, even with bf16 arithmetic.
    """

    def forward(self, blocks: KernelInputs) -> tuple[Tensor, Tensor]:
        query, key, value, spans, scale = blocks
        output, lse = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        for count, queries, keys, masking in _calls(spans):
            inputs = (_batched(rows.float(), count) for rows in (query[queries], key[keys], value[keys]))
            results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *inputs, 0.0, scale=scale, **masking
            )
            for target, result in zip((output[queries], lse[queries]), results, strict=True):
                _batched(target, count).copy_(result)
        return output, lse

    def backward(self, blocks: KernelInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        query, key, value, spans, scale = blocks
        d_query, write = query.new_empty(query.shape), Tensor.add_ if spans.window else Tensor.copy_
        d_key, d_value = (  # tiles share keys
            torch.zeros(key.shape) if spans.window else key.new_empty(key.shape) for _ in range(2)
        )
        for count, queries, keys, masking in _calls(spans):
            inputs = (grad[queries], query[queries], key[keys], value[keys], output[queries], lse[queries])
            results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(_batched(rows.float(), count) for rows in inputs), 0.0, scale=scale, **masking
            )
            _batched(d_query[queries], count).copy_(results[0])
            for target, result in zip((d_key[keys], d_value[keys]), results[1:], strict=True):
                write(_batched(target, count), result)
        return d_query, d_key, d_value


def _by_kv_head(rows: Tensor, count: int, kv_heads: int) -> Tensor:
    """[count * length, heads, dim] as [count, KV heads, length, the heads of each, dim]."""
    return rows.unflatten(1, (kv_heads, -1)).unflatten(0, (count, -1)).transpose(1, 2)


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


def _hide(scores: Tensor, length: int, window: int | None) -> None:
    """Without a window, only the tile's own keys can be hidden."""
    width = scores.shape[2] if window else length
    mask = torch.where(visible(length, width, window, scores.device), 0.0, -torch.inf).bfloat16()
    scores[..., -width:].add_(mask.repeat_interleave(scores.shape[1] // length, dim=0))


class CpuBf16Kernel(CpuFlashKernel):
    """For a CPU with bf16 arithmetic, on which the backward pass is twice as fast as five bf16 products.

    It rounds where a GPU's flash attention does. A score is rounded only once its row's lse is taken off,
    inside the product, so that the weights that matter lose little.
    """

    def backward(self, blocks: KernelInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        query, key, value, spans, scale = blocks
        if query.dtype != torch.bfloat16:
            return super().backward(blocks, grad, output, lse)
        rounded_lse = lse[..., None].bfloat16()
        # Each row's weights are then off by one factor, which its gradient makes up for.
        grad = (grad * (rounded_lse - lse[..., None]).exp()).bfloat16()
        mean = torch.linalg.vecdot(grad.float(), output.float())[..., None].bfloat16()
        d_query, d_key, d_value = query.new_empty(query.shape), torch.zeros(key.shape), torch.zeros(key.shape)
        for count, rows, seen in _tiles(spans, query.shape[1]):
            arrange = functools.partial(_by_kv_head, count=count, kv_heads=key.shape[1])
            queries, grads, lses, means, keys, values = (
                arrange(x).contiguous().view(count * key.shape[1], -1, x.shape[2])
                for x in (query[rows], grad[rows], rounded_lse[rows], mean[rows], key[seen], value[seen])
            )
            weights = lses.baddbmm(queries, keys.mT, beta=-1, alpha=scale)
            if spans.causal:
                _hide(weights, (rows.stop - rows.start) // count, spans.window)
            d_scores = means.baddbmm(grads, values.mT, beta=-scale, alpha=scale).mul_(weights.exp_())
            for target, write, result in (
                (arrange(d_query[rows]), Tensor.copy_, d_scores.bmm(keys)),
                (arrange(d_key[seen]), Tensor.add_, d_scores.mT.bmm(queries)),
                (arrange(d_value[seen]), Tensor.add_, weights.mT.bmm(grads)),
            ):
                write(target, result.view(target.shape))
        return d_query, d_key, d_value
