"""The built-in sampler's cache in the dtypes that it has on an accelerator."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from mindspeed_rl_port.devices.kernel_check import draw
from mindspeed_rl_port.rollout.builtin.cache import CacheSize, GroupCache, Span


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("score", [0, 200, 50_000])
def test_large_scores_cost_decoding_no_precision(dtype, score):
    """Biases on Q and K, as in Qwen2, give such scores. bf16 has steps of 1 at 200."""
    prompt, answer = 20, 6
    query, key, value = draw([(1, heads, prompt + answer, 16) for heads in (4, 2, 2)], dtype)
    query[..., 0], key[..., 0] = score / 5, 20
    wide = (x.double() for x in (query, key, value))
    exact = scaled_dot_product_attention(*wide, is_causal=True, enable_gqa=True)

    cache = GroupCache(dtype)
    cache.resize(CacheSize(1, prompt, 1, answer))
    cache.prefill(0, *(x[:, :, :prompt] for x in (query, key, value)), 0.25, [Span(0, prompt)], [prompt])
    for place in range(prompt, prompt + answer):
        grid = cache.grid([Span(0, prompt, 0, place + 1 - prompt)])
        output = cache.decode(0, *(x[:, :, place, None] for x in (query, key, value)), 0.25, grid)
        wanted = exact[0, :, place].flatten()
        assert (output.flatten() - wanted).norm() < 0.01 * wanted.norm()
