"""The start-up check of a device's kernels against plain maths."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from mindspeed_rl_port.devices.kernel import Kernel, KernelInputs, Spans
from mindspeed_rl_port.errors import RunError

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
_CASES = (
    Spans(True, (1, 19, 19, 6), (1, 19, 19, 6)),
    Spans(False, (5, 1, 18), (2, 21, 7)),
    Spans(False, (1, 1, 1), (4, 1, 9)),
)
# Blocks shorter than the window and longer than a kernel's tile, with and without earlier keys.
_WINDOW_CASES = (
    Spans(True, (1, 3, 19, 6, 1), (1, 3, 19, 10, 5), window=5),
    Spans(True, (1, 1), (2, 1), window=2),
    Spans(True, (300, 40), (300, 169), window=130),
)
_SCALE = 0.2
Shape = tuple[int, ...]


def check_kernel(kernel: Kernel, device: torch.device, dtype: torch.dtype, windows: bool = False) -> None:
    """Windows are checked apart, so that a fault in them stops only the models that have one."""
    for spans in _WINDOW_CASES if windows else _CASES:
        query_shape, key_shape = (sum(spans.query_lengths), 4, 32), (sum(spans.key_lengths), 2, 32)
        grad, *inputs = draw([query_shape, query_shape, key_shape, key_shape], dtype)
        leaves = [tensor.double().requires_grad_() for tensor in inputs]
        # As in a ring, backward gets the result of a merge with keys that this call does not hold.
        merged, merged_lse = _plain_attention(leaves, spans, other_score=1.0)
        plain = (*_plain_attention(leaves, spans), *torch.autograd.grad(merged, leaves, grad.double()))

        grad, query, key, value, merged = (x.detach().to(dtype).to(device) for x in (grad, *inputs, merged))
        lse = merged_lse.detach().float().to(device)
        blocks = KernelInputs(query, key, value, spans, _SCALE)
        ours = (*kernel.forward(blocks), *kernel.backward(blocks, grad, merged, lse))
        names = ("output", "log-sum-exp", "query gradient", "key gradient", "value gradient")
        compare(
            "window attention" if windows else "attention", zip(names, ours, plain, strict=True), dtype, ""
        )


def draw(shapes: Sequence[Shape], dtype: torch.dtype, seed: int = 0) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def compare(kernel: str, results: Iterable[tuple[str, Tensor, Tensor]], dtype: torch.dtype, fix: str) -> None:
    for name, ours, plain in results:
        difference = ours.detach().cpu().double() - plain.detach()
        error = float(difference.norm() / plain.detach().norm().clamp(min=1e-30))
        if not error <= _TOLERANCE[dtype]:
            raise RunError(
                f"The {ours.device.type} {kernel} kernel disagrees with plain maths in its {name} "
                f"(relative error {error:.1e}, {dtype}, torch {torch.__version__}). "
                f"Install the versions in docs/devices.md{fix}."
            )


def first_line(error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0].removesuffix(".")
    return f"{type(error).__name__}: {cause}"


def _plain_attention(
    inputs: list[Tensor], spans: Spans, other_score: float = -torch.inf
) -> tuple[Tensor, Tensor]:
    """The output and lse, with one more key whose value is zero."""
    query, key, value = inputs
    blocks = []
    for queries, keys in zip(spans.query_lengths, spans.key_lengths, strict=True):
        distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        blocks.append((distance >= 0) & (distance < (spans.window or keys)) | (not spans.causal))
    visible = torch.block_diag(*blocks)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * _SCALE
    scores = nn.functional.pad(scores.masked_fill(~visible, -torch.inf), (0, 1), value=other_score)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], value), scores.logsumexp(-1).T
