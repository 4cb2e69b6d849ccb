import torch
from torch.utils._python_dispatch import TorchDispatchMode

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
