"""MXFP4, from the Open Compute Project: numbers of 4 bits, of which every 32 share a power of two."""

import torch
from torch import Tensor

BLOCKS, SCALES = "_blocks", "_scales"  # end the names of a weight's two tensors
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the low three bits. The fourth is the sign
_EXPONENT_BIAS = 127


def unpacked(blocks: Tensor, scales: Tensor) -> Tensor:
    """Bytes [row, block, 16] and exponents [row, block] as bf16 [row, column], which holds them exactly."""
    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
    codes = torch.arange(256)
    pairs = torch.stack([values[codes % 16], values[codes // 16]], dim=1)  # a byte's low half comes first
    factors = torch.exp2(scales.float() - _EXPONENT_BIAS)
    return pairs[blocks.int()].mul_(factors[..., None, None]).flatten(1).bfloat16()
