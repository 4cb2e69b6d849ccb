"""Matrix products where torch's are slow on a CPU: in bf16, with few rows, and on AMD's.

Without bf16 arithmetic, torch's bf16 products are up to 100 times slower than its fp32 ones. bf16 hardware
multiplies exactly and sums in fp32, so widening the operands and rounding the result is the same product.
"""

import functools
import platform
from collections.abc import Callable

import torch
from torch import Tensor, nn

_stock_matmul = torch.matmul
_USUAL_ROWS = 32
_LEAST_ONEDNN_WORK = 1 << 24  # multiplications. oneDNN writes a kernel for each shape, which must pay
_MOST_PACKED_OUTPUTS = 4096  # fbgemm packs down the columns, so a taller weight misses the cache on each read


@functools.cache
def cpu_multiplies_bf16() -> bool:
    if platform.machine() == "aarch64":
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported()


@functools.cache
def prefers_onednn() -> bool:
    """On AMD's CPUs, which alone have SSE4a, torch's fp32 products (MKL's) are up to twice as slow."""
    return bool(torch.cpu.get_capabilities().get("sse4a")) and torch.backends.mkldnn.is_available()


def multiplying_dtype(dtype: torch.dtype, place: torch.device) -> torch.dtype:
    """The dtype in which a device multiplies `dtype`'s values fastest."""
    widen = place.type == "cpu" and dtype == torch.bfloat16 and not cpu_multiplies_bf16()
    return torch.float32 if widen else dtype


def operand(tensor: Tensor) -> Tensor:
    return tensor.to(multiplying_dtype(tensor.dtype, tensor.device))


def matmul(left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor:
    """In place of torch.matmul."""
    if out is not None:
        return _stock_matmul(left, right, out=out)
    if left.dtype == right.dtype != multiplying_dtype(left.dtype, left.device):
        return product(operand(left), operand(right)).to(left.dtype)
    return product(left, right)


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, for operands that are in `multiplying_dtype`."""
    if (
        left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and right.dim() == 2 <= left.dim()
        and left.numel() * right.shape[1] >= _LEAST_ONEDNN_WORK
        and (right.is_contiguous() or right.T.is_contiguous())
        and not (torch.is_grad_enabled() and (left.requires_grad or right.requires_grad))
        and prefers_onednn()
    ):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")  # type: ignore[no-any-return]
    return _stock_matmul(left, right)


def add_product_(total: Tensor, left: Tensor, right: Tensor, scale: float = 1) -> Tensor:
    """Adds scale * left @ right to a contiguous tensor in place, and rounds once."""
    flat, left = total.flatten(0, -2), operand(left.flatten(0, -2))
    if left.dtype == total.dtype:
        flat.addmm_(left, right, alpha=scale)
    else:
        flat.add_(left @ operand(right), alpha=scale)
    return total


def fixed_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A linear layer for inference, over rows in `multiplying_dtype`.

    A CPU rearranges the weight for every product, which is half the work for a few rows. This does it once.
    """
    dtype = multiplying_dtype(weight.dtype, weight.device)
    bias = None if bias is None else bias.to(dtype)
    if weight.is_cpu and dtype != weight.dtype and torch.backends.quantized.engine in ("x86", "fbgemm"):
        return _stored_in_fp16(weight, bias)
    weight = weight.to(dtype)
    if weight.is_cpu and dtype != torch.float16 and torch.backends.mkldnn.is_available():
        tiles = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, tiles, bias, "none", [], "")
    return functools.partial(nn.functional.linear, weight=weight, bias=bias)


def _stored_in_fp16(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """It multiplies in fp32. fp16 holds a bf16 weight exactly, or to 3e-8 if it is below 8e-6."""
    if len(weight) > _MOST_PACKED_OUTPUTS:
        weights = weight.split(_MOST_PACKED_OUTPUTS)
        biases = [None] * len(weights) if bias is None else bias.split(_MOST_PACKED_OUTPUTS)
        parts = list(map(_stored_in_fp16, weights, biases))
        return lambda rows: torch.cat([part(rows) for part in parts], dim=-1)
    halves = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)
    return lambda rows: torch.ops.quantized.linear_dynamic_fp16(rows, halves)
