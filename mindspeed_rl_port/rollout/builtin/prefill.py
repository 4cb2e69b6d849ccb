"""Attention for the last tokens of one sequence. Tensors are [1, heads, position, dim]."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from mindspeed_rl_port.devices.kernel import WINDOW_TILE, Spans, visible

_SPARE_CHANNELS = 8  # kernels take a multiple of this


def attend_from_last(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    """Causal attention, where only the last positions have queries."""
    attend = _attend if sinks is None else partial(_attend_with_sinks, sinks)
    length = queries.shape[2]
    if not window or keys.shape[2] <= window:
        return attend(queries, keys, values, scale, None)
    keys, values = (x[:, :, -(length + window - 1) :] for x in (keys, values))
    outputs = []
    for rows, seen in Spans(True, (length,), (keys.shape[2],), window).tiles(lambda reach: WINDOW_TILE):
        mask = visible(rows.stop - rows.start, seen.stop - seen.start, window, keys.device)
        outputs.append(attend(queries[:, :, rows], keys[:, :, seen], values[:, :, seen], scale, mask))
    return torch.cat(outputs, dim=2)


def _attend_with_sinks(
    sinks: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None
) -> Tensor:
    """A sink is a first key whose value is zero. Its score comes from spare channels, where only it has ones.

    As a column of the mask, it would need a mask for each head. A second channel holds what bf16 rounds away.
    """
    dim, scores = queries.shape[3], sinks.float()[:, None] / scale
    queries = pad(queries, (0, _SPARE_CHANNELS))
    queries[..., dim] = scores
    queries[..., dim + 1] = scores - queries[..., dim]
    keys, values = (pad(x, (0, _SPARE_CHANNELS, 1, 0)) for x in (keys, values))
    keys[:, :, 0, dim:] = 1
    mask = None if mask is None else pad(mask, (1, 0), value=True)
    return _attend(queries, keys, values, scale, mask)[..., :dim]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """Without a mask, it is causal."""
    (_, heads, length, dim), (_, kv_heads, whole, _) = queries.shape, keys.shape
    attention, earlier = partial(scaled_dot_product_attention, scale=scale), whole - length
    # Blank queries then cost less than a mask, which rules out the fastest kernels.
    if mask is None and earlier <= length:
        queries = pad(queries, (0, 0, earlier, 0)) if earlier else queries
        return attention(queries, keys, values, is_causal=True, enable_gqa=True)[:, :, earlier:]
    # KV heads become the batch, since with a mask enable_gqa makes CUDA hold every score.
    keys, values = (x.transpose(0, 1).expand(-1, heads // kv_heads, -1, -1) for x in (keys, values))
    mask = visible(length, whole, None, keys.device) if mask is None else mask
    return attention(queries.reshape(kv_heads, -1, length, dim), keys, values, mask).flatten(0, 1)[None]
