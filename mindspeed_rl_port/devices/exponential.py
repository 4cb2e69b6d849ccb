"""The exponential of a large tensor."""

import math

import torch
from torch import Tensor

from mindspeed_rl_port.devices.matmul import prefers_onednn


def exp(values: Tensor, out: Tensor | None = None) -> Tensor:
    """torch's fp32 exp is MKL's, which on AMD's CPUs takes five times as long as its exp2."""
    if values.is_cpu and prefers_onednn():
        return torch.mul(values, math.log2(math.e), out=out).exp2_()
    return torch.exp(values, out=out)
