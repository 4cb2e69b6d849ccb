"""The CPU's own norm, SwiGLU and exponential, against autograd in fp64."""

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from mindspeed_rl_port.devices import exponential
from mindspeed_rl_port.devices.cpu_layers import CpuRMSNorm, SwiGLU
from mindspeed_rl_port.devices.kernel_check import draw

TOLERANCE = {torch.float32: 1e-6, torch.bfloat16: 2**-8}
ARRANGEMENTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, 1),
    "sliced": lambda x: x[:, 1:],
    "no rows": lambda x: x[:0],
}
every_input = pytest.mark.parametrize(
    ("dtype", "arrange"),
    [pytest.param(d, f, id=f"{d}-{name}") for d in TOLERANCE for name, f in ARRANGEMENTS.items()],
)


def assert_near(ours, exact):
    assert ours.shape == exact.shape
    assert (ours - exact).norm() <= TOLERANCE[ours.dtype] * exact.norm()


@every_input
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_norms_gradients_keep_their_digits_over_many_rows(dtype, arrange, is_frozen):
    hidden, grad, sizes, gains = draw([(3000, 3, 48), (3000, 3, 48), (3000, 3, 1), (48,)], dtype)
    hidden, grad = arrange((hidden + 1) * sizes.exp()).requires_grad_(), arrange(grad + 1)
    norm = CpuRMSNorm(48, eps=1e-5, dtype=dtype)
    norm.weight = torch.nn.Parameter(gains + 1, requires_grad=not is_frozen)
    norm(hidden).backward(grad)

    wide, weight = (x.detach().double().requires_grad_() for x in (hidden, norm.weight))
    rms_norm(wide, [48], weight, 1e-5).backward(grad.double())
    assert_near(hidden.grad, wide.grad)
    if not is_frozen:
        assert_near(norm.weight.grad, weight.grad)


def test_the_norms_gradient_keeps_its_digits_where_it_nearly_cancels():
    """A gradient along the input changes only its length, which the norm takes off."""
    hidden, noise = draw([(200, 576)] * 2, torch.bfloat16)
    hidden = (hidden + 1).requires_grad_()
    grad, wide = hidden.detach() + 0.01 * noise, hidden.detach().double().requires_grad_()
    CpuRMSNorm(576, eps=1e-5, dtype=torch.bfloat16)(hidden).backward(grad)
    rms_norm(wide, [576], eps=1e-5).backward(grad.double())
    assert_near(hidden.grad, wide.grad)


@every_input
def test_swiglu_is_the_same_with_and_without_a_gradient(dtype, arrange):
    hidden, grad = map(arrange, draw([(30, 3, 48), (30, 3, 24)], dtype))
    without = SwiGLU.apply(hidden)
    output = SwiGLU.apply(hidden.requires_grad_())
    output.backward(grad)

    wide = hidden.detach().double().requires_grad_()
    exact = silu(wide[..., :24]) * wide[..., 24:]
    exact.backward(grad.double())
    assert torch.equal(output, without)
    assert_near(output, exact)
    assert_near(hidden.grad, wide.grad)


@pytest.mark.parametrize("is_amd", [False, True])
def test_the_exponential_is_right_on_either_vendors_cpu(monkeypatch, is_amd):
    monkeypatch.setattr(exponential, "prefers_onednn", lambda: is_amd)
    values = torch.tensor([0, -1e-4, -1, -20, -1e30, -torch.inf])
    exact = values.double().exp().float()
    torch.testing.assert_close(exponential.exp(values), exact, rtol=2e-6, atol=0)
    assert exponential.exp(values, out=values) is values
    torch.testing.assert_close(values, exact, rtol=2e-6, atol=0)
