"""torch's matrix products on CUDA that take bf16 and give fp32."""

from typing import Any

import torch
from torch import Tensor

from simulator.kernels import Kernel


def install(aten: torch.library.Library) -> None:
    aten.impl("addmm.dtype_out", Kernel("addmm", _add_product), "PrivateUse1")
    aten.impl("mm.dtype", Kernel("mm", _product), "PrivateUse1")


def _product(left: Tensor, right: Tensor, dtype: Any) -> Tensor:
    assert left.dtype == right.dtype and dtype == torch.float32
    return left.float() @ right.float()


def _add_product(start: Tensor, left: Tensor, right: Tensor, dtype: Any, *, out: Tensor) -> Tensor:
    assert left.dtype == right.dtype and start.dtype == out.dtype == dtype == torch.float32
    return torch.addmm(start, left.float(), right.float(), out=out)
