from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_rl_port.devices import compiled
from mindspeed_rl_port.devices.compiled_forms import COMPILED
from mindspeed_rl_port.devices.copies import order_of, plain_sum_rows
from mindspeed_rl_port.models import dispatch


class Atomics(TorchDispatchMode):
    """An accelerator adds one row at a time, and rounds after each. A CPU's kernels would hide that."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__.rstrip("_") not in ("scatter_add", "index_add"):
            return function(*args, **(kwargs or {}))
        total, _, index, rows = args
        for place, row in zip(index.view(len(rows), -1)[:, 0].tolist(), rows, strict=True):
            total[place] += row
        return total


def test_experts_results_and_their_tokens_gradients_are_rounded_once():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(50, 16, generator=generator).bfloat16().requires_grad_()
    chosen = torch.rand(50, 32, generator=generator).topk(8).indices
    results = torch.randn(400, 16, generator=generator).bfloat16()
    with Atomics():
        order = order_of(chosen, 32)
        copies = dispatch._Copy.apply(tokens, order, plain_sum_rows)
        summed = dispatch._Sum.apply(results, order, plain_sum_rows)
        (gradient,) = torch.autograd.grad(copies, tokens, results)
    sources = torch.zeros(50, 32).scatter_(1, chosen, 1).T.nonzero()[:, 1]
    exact = torch.zeros(50, 16, dtype=torch.float64).index_add_(0, sources, results.double()).bfloat16()
    assert torch.equal(copies, tokens[sources])
    assert (torch.equal(summed, exact), torch.equal(gradient, exact)) == (True, True)


@pytest.mark.parametrize("top_k", [1, 3])
def test_the_fused_weights_are_a_softmax_however_far_apart_the_logits_are(monkeypatch, top_k):
    """Replayed routes may hold an expert that the router finds most unlikely."""
    monkeypatch.setattr(compiled.Compiled, "__call__", lambda form, *tensors: form.function(*tensors))
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    logits = (draw(40, 8) * torch.logspace(-1, 3, 40).unsqueeze(1)).requires_grad_()
    chosen, grad = draw(40, 8).topk(top_k).indices, draw(40 * top_k)
    is_chosen = torch.zeros(40, 8, dtype=torch.bool).scatter_(1, chosen, True)
    expected = logits.double().where(is_chosen, -torch.inf).softmax(1).T[is_chosen.T].float()
    weights = COMPILED.chosen_softmax(logits, order_of(chosen, 8))
    torch.testing.assert_close(weights, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, grad) for each in (weights, expected)))
