"""Block attention on any CPU, in fp32."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mindspeed_rl_port.devices.kernel import WINDOW_TILE, Gradients, KernelInputs, Spans, visible


def _batched(rows: Tensor, count: int) -> Tensor:
    """[count * length, heads, ...] as [count, heads, length, ...]."""
    return rows.unflatten(0, (count, -1)).transpose(1, 2)


@functools.lru_cache(8)
def causal_mask(queries: int, keys: int, window: int | None) -> Tensor:
    return torch.where(visible(queries, keys, window, torch.device("cpu")), 0.0, -torch.inf)


def _calls(spans: Spans) -> Iterator[tuple[int, slice, slice, dict[str, Any]]]:
    """A count of equal blocks, their query rows and key rows, and the arguments that say what each sees."""
    if not spans.window:
        yield from ((*run, {"is_causal": spans.causal}) for run in spans.runs())
        return
    for queries, keys in spans.tiles(lambda reach: WINDOW_TILE):
        mask = causal_mask(queries.stop - queries.start, keys.stop - keys.start, spans.window)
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
