"""The attention that both vendors document, a sequence at a time in fp64."""

from itertools import pairwise

import torch

NAN = float("nan")


def _sequences(query, key, query_bounds, key_bounds, alignment, scale, before=None):
    """Rows, key rows and scores [heads, rows, key rows].

    The alignment of a causal mask is a corner. Under a band, a row sees so many keys `before` the diagonal's.
    """
    assert len(query_bounds) == len(key_bounds) and query.shape[1] % key.shape[1] == 0
    assert query_bounds[-1] <= len(query) and key_bounds[-1] <= len(key), "out-of-bounds read"
    for (q0, q1), (k0, k1) in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        assert q0 <= q1 and k0 <= k1
        scores = _heads_first(query[q0:q1], query) @ _heads_first(key[k0:k1], query).mT * scale
        if alignment:
            shift = (k1 - k0) - (q1 - q0) if alignment == "bottom-right" else 0
            scores = scores.masked_fill(torch.ones(q1 - q0, k1 - k0).triu(shift + 1).bool(), -torch.inf)
            if before is not None:
                too_old = torch.ones(q1 - q0, k1 - k0).tril(shift - before - 1).bool()
                scores = scores.masked_fill(too_old, -torch.inf)
        yield slice(q0, q1), slice(k0, k1), scores


def _heads_first(rows, query):
    return rows.double().repeat_interleave(query.shape[1] // rows.shape[1], dim=1).transpose(0, 1)


def attend(query, key, value, *layout):
    """The output and lse [rows, heads]. A row with no keys has lse -inf. One in no sequence holds NaN."""
    output, lse = query.new_full(query.shape, NAN), torch.full(query.shape[:2], NAN)
    for rows, keys, scores in _sequences(query, key, *layout):
        lse[rows] = scores.logsumexp(-1).T
        output[rows] = (scores.softmax(-1).nan_to_num() @ _heads_first(value[keys], query)).transpose(0, 1)
    return output, lse


def attend_backward(grad, query, key, value, output, lse, *layout):
    """Trusts the output and lse that it is given, as the kernels do."""
    d_query, d_key, d_value = (x.new_full(x.shape, NAN) for x in (query, key, value))
    for rows, keys, scores in _sequences(query, key, *layout):
        g, q, o, k, v = (
            _heads_first(x, query) for x in (grad[rows], query[rows], output[rows], key[keys], value[keys])
        )
        probs = (scores - lse[rows].T.unsqueeze(-1)).exp()
        d_scores = probs * (g @ v.mT - (g * o).sum(-1, keepdim=True)) * layout[3]
        d_query[rows] = (d_scores @ k).transpose(0, 1)
        for total, per_head in ((d_key, d_scores.mT @ q), (d_value, probs.mT @ g)):
            total[keys] = per_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return d_query, d_key, d_value
