"""Block attention in plain maths, a tile of queries at a time, for what a vendor's kernel cannot take.

Shapes: q query rows, t key rows, k KV heads, g query heads per KV head, d head size.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from mindspeed_rl_port.devices.kernel import Gradients, KernelInputs, Spans, visible

TILE_SCORES = 1 << 25  # elements, so 128 MiB


def _tiles(query: Tensor, key: Tensor, spans: Spans, scale: float) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each tile's query rows, the key rows that they see, and their scores [q, k, g, t]."""
    per_head = TILE_SCORES // (query.shape[1] * query.shape[2])
    for rows, seen in spans.tiles(lambda reach: max(per_head // reach, 1)):
        scores = torch.einsum("qkgd,tkd->qkgt", query[rows], key[seen]).mul_(scale)
        if spans.causal:
            mask = visible(len(scores), scores.shape[3], spans.window, scores.device)
            scores.masked_fill_(~mask[:, None, None], -torch.inf)
        yield rows, seen, scores


class TiledKernel:
    def forward(self, blocks: KernelInputs) -> tuple[Tensor, Tensor]:
        query, key, value, spans, scale = blocks
        grouped, key, value = query.float().unflatten(1, (key.shape[1], -1)), key.float(), value.float()
        output, lse = grouped.new_empty(grouped.shape), grouped.new_empty(grouped.shape[:3])
        for rows, seen, scores in _tiles(grouped, key, spans, scale):
            lse[rows] = scores.logsumexp(-1)
            output[rows] = torch.einsum("qkgt,tkd->qkgd", scores.softmax(-1), value[seen])
        return output.flatten(1, 2).to(query.dtype), lse.flatten(1)

    def backward(self, blocks: KernelInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        query, key, value, spans, scale = blocks
        grad, query, output, lse = (
            x.float().unflatten(1, (key.shape[1], -1)) for x in (grad, query, output, lse.unsqueeze(-1))
        )
        key, value = key.float(), value.float()
        d_query, d_key, d_value = (x.new_zeros(x.shape) for x in (query, key, value))
        mean = (grad * output).sum(-1, keepdim=True)
        for rows, seen, scores in _tiles(query, key, spans, scale):
            probs = scores.sub_(lse[rows]).exp_()
            d_value[seen] += torch.einsum("qkgt,qkgd->tkd", probs, grad[rows])
            d_probs = torch.einsum("qkgd,tkd->qkgt", grad[rows], value[seen])
            d_scores = d_probs.sub_(mean[rows]).mul_(probs).mul_(scale)
            d_query[rows] = torch.einsum("qkgt,tkd->qkgd", d_scores, key[seen])
            d_key[seen] += torch.einsum("qkgt,qkgd->tkd", d_scores, query[rows])
        return d_query.flatten(1, 2), d_key, d_value
