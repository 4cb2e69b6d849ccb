"""The start-up check of a device's attention kernel against plain maths."""

import torch
from torch import Tensor

from mindspeed_rl_port.devices.kernel import Kernel, Spans
from mindspeed_rl_port.errors import RunError

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
_CASES = (Spans(True, (1, 19, 19, 6), (1, 19, 19, 6)), Spans(False, (5, 1, 18), (2, 21, 7)))
_SCALE = 0.2


def check_kernel(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    for spans in _CASES:
        query_shape, key_shape = (sum(spans.query_lengths), 4, 32), (sum(spans.key_lengths), 2, 32)
        grad, *inputs = (
            torch.randn(shape, generator=generator).to(dtype)
            for shape in (query_shape, query_shape, key_shape, key_shape)
        )
        query, key, value = (tensor.to(device) for tensor in inputs)
        output, lse = kernel.forward(query, key, value, spans, _SCALE)
        got = (output, lse, *kernel.backward(grad.to(device), query, key, value, output, lse, spans, _SCALE))
        names = ("output", "log-sum-exp", "query gradient", "key gradient", "value gradient")
        for name, ours, plain in zip(names, got, _plain_maths(grad, inputs, spans), strict=True):
            error = float((ours.cpu().double() - plain).norm() / plain.norm())
            if not error <= _TOLERANCE[dtype]:
                raise RunError(
                    f"The {device.type} attention kernel disagrees with plain maths in its {name} "
                    f"(relative error {error:.1e}, {dtype}, torch {torch.__version__}). "
                    "Install the versions in requirements/."
                )


def _plain_maths(grad: Tensor, inputs: list[Tensor], spans: Spans) -> tuple[Tensor, ...]:
    leaves = query, key, value = [tensor.double().requires_grad_() for tensor in inputs]
    blocks = [torch.ones(q, k) for q, k in zip(spans.query_lengths, spans.key_lengths, strict=True)]
    visible = torch.block_diag(*(block.tril() if spans.causal else block for block in blocks)).bool()
    repeats = query.shape[1] // key.shape[1]
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(repeats, dim=1)) * _SCALE
    scores = scores.masked_fill(~visible, -torch.inf)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value.repeat_interleave(repeats, dim=1))
    return (
        output.detach(),
        scores.detach().logsumexp(-1).T,
        *torch.autograd.grad(output, leaves, grad.double()),
    )
