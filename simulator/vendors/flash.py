"""CPU bodies for torch's own CUDA flash operators. Calls reach them through torch's real schemas."""

from collections import Counter

import torch

from simulator.vendors.maths import attend, attend_backward

DTYPES = {torch.bfloat16, torch.float16}
CALLS = Counter()


def install(library, kernel=None):
    """`library` is an IMPL library of aten. Without the simulated device's `kernel`, they serve the CPU."""
    for name, body, on_shapes in (
        ("_flash_attention_forward", _forward, _forward_shapes),
        ("_flash_attention_backward", _backward, _backward_shapes),
    ):
        if kernel:
            library.impl(name, kernel(name, body, on_shapes), "PrivateUse1")
        else:
            library.impl(name, body, "CPU")


def _forward_shapes(query, *args, **kwargs):
    assert query.dtype in DTYPES and query.shape[2] % 8 == 0 and query.shape[2] <= 256
    lse = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    return query.new_empty(query.shape), lse, *(query.new_empty(0) for _ in range(3))


def _backward_shapes(grad, query, key, value, *args, **kwargs):
    return tuple(x.new_empty(x.shape) for x in (query, key, value))


def _layout(
    query,
    key,
    value,
    cum_q,
    cum_k,
    max_q,
    max_k,
    dropout_p,
    is_causal,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
):
    assert query.dtype == key.dtype == value.dtype and query.dtype in DTYPES
    assert query.ndim == 3 and key.shape == value.shape and query.shape[2] == key.shape[2]
    assert query.shape[2] % 8 == 0 and query.shape[2] <= 256 and dropout_p == 0
    for x in (query, key, value):
        assert x.stride(2) == 1 and not (x.stride(0) % 8 or x.stride(1) % 8 or x.storage_offset() % 8)
    for offsets, longest in ((cum_q, max_q), (cum_k, max_k)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous() and offsets[0] == 0
        assert len(offsets) > 1 and offsets.diff().max() <= longest, "rows past the maximum are skipped"
    if max_q == 1 and query.shape[1] > key.shape[1]:
        assert len(query) == len(cum_q) - 1, "the decoding path reshapes to one query a sequence"
    scale = query.shape[2] ** -0.5 if scale is None else scale
    before = window_size_left if 0 <= (-1 if window_size_left is None else window_size_left) < max_k else None
    assert is_causal or (window_size_left, window_size_right) == (None, None), (
        "only causal bands are modelled"
    )
    return cum_q.tolist(), cum_k.tolist(), "bottom-right" if is_causal else None, scale, before


def _forward(query, key, value, cum_q, cum_k, max_q, max_k, dropout_p, is_causal, debug_mask, **options):
    CALLS["flash forward"] += 1
    layout = _layout(query, key, value, cum_q, cum_k, max_q, max_k, dropout_p, is_causal, **options)
    output, lse = attend(query, key, value, *layout)
    lse = lse.masked_fill(lse.isneginf(), torch.inf).T.contiguous()
    return output, lse, torch.empty(2, dtype=torch.uint64), torch.empty(()), torch.empty(0)


def _backward(grad, query, key, value, output, lse, *bounds_and_state, **options):
    CALLS["flash backward"] += 1
    *bounds, rng_state, _ = bounds_and_state
    assert grad.dtype == output.dtype == query.dtype and grad.shape == output.shape == query.shape
    assert lse.dtype == torch.float32 and rng_state.dtype == torch.uint64
    raw = lse.as_strided((query.shape[1], len(query)), (len(query), 1))  # shape and strides are ignored
    return attend_backward(
        grad, query, key, value, output, raw.T, *_layout(query, key, value, *bounds, **options)
    )
