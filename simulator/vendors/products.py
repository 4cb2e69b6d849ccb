"""torch's matrix product on CUDA that takes bf16 and adds to an fp32 total."""

from typing import Any

import torch
from torch import Tensor

from simulator.kernels import Kernel


def install(aten: torch.library.Library) -> None:
    aten.impl("addmm.dtype_out", Kernel("addmm", _add_product), "PrivateUse1")


def _add_product(start: Tensor, left: Tensor, right: Tensor, dtype: Any, *, out: Tensor) -> Tensor:
    assert left.dtype == right.dtype and start.dtype == out.dtype == dtype == torch.float32
    return torch.addmm(start, left.float(), right.float(), out=out)
