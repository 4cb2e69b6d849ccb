"""What attention allocates and rounds around its kernel calls, on one rank in bf16."""

import numpy as np
import pytest
import torch

from mindspeed_rl_port.attention.blocks import schedule_of
from mindspeed_rl_port.attention.ring import Ring, RingAttention
from mindspeed_rl_port.devices.kernel import plain_merge
from mindspeed_rl_port.devices.tiled import TiledKernel
from mindspeed_rl_port.packing.layout import NONE, Layout


class InBf16(TiledKernel):
    """Like a vendor's kernel, it rounds its gradients. It keeps its last results."""

    def forward(self, blocks):
        self.output, lse = super().forward(blocks)
        return self.output, lse

    def backward(self, *args):
        self.grads = [grad.bfloat16() for grad in super().backward(*args)]
        return self.grads


def attended(kernel, schedule, rows):
    generator = torch.Generator().manual_seed(0)
    grad, *inputs = (
        torch.randn(rows, 2, 8, generator=generator).bfloat16().requires_grad_() for _ in range(4)
    )
    output = RingAttention.apply(*inputs, None, schedule, Ring(kernel, None), 0.3, plain_merge)
    return output, *torch.autograd.grad(output, inputs, grad)


def schedule_for(lengths, parents, window=None):
    return schedule_of(Layout(np.array(lengths), np.array(parents)), window, 0, torch.device("cpu"))


@pytest.mark.parametrize("window", [None, 3])
def test_a_single_calls_results_are_passed_on_without_a_copy(window):
    kernel = InBf16()
    results = attended(kernel, schedule_for([9, 5], [NONE, NONE], window), 14)
    assert [x.data_ptr() for x in results] == [x.data_ptr() for x in (kernel.output, *kernel.grads)]


@pytest.mark.parametrize(
    ("parents", "window", "in_fp32"),
    [
        ([NONE, 0, 0, NONE, 3, 3], None, (False, False)),
        ([NONE, 0, 1, 1, 0, 0], None, (True, True)),
        ([NONE, 0, 1, 1, 0, 0], 4, (False, True)),
    ],
    ids=["shared prompts", "a forest", "a window"],
)
def test_a_sum_stays_in_bf16_only_where_fp32_would_give_the_same_bits(parents, window, in_fp32):
    schedule = schedule_for([6, 4, 5, 3, 2, 7], parents, window)
    assert (schedule.fp32_queries, schedule.fp32_keys) == in_fp32
    wide = type(schedule)(schedule.steps, True, True)
    torch.testing.assert_close(attended(InBf16(), schedule, 27), attended(InBf16(), wide, 27), rtol=0, atol=0)
