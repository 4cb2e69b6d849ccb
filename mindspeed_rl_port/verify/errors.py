"""How far a result is from the reference, and how far it may be.

The tolerance is a multiple of the yardstick, which is the error that transformers itself makes in bf16, with
the same weights and tokens. In fp32 the yardstick is zero, and the tolerance is fixed.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mindspeed_rl_port.packing.sample import Floats

FP32_TOLERANCE = 1e-4
# In yardsticks. One token's or one tensor's error varies more by chance than that of a whole batch or model.
WHOLE_TOLERANCE, PART_TOLERANCE = 2.0, 4.0
Errors = Mapping[str, float]


@dataclass(frozen=True)
class Check:
    name: str
    error: float
    yardstick: float = 0.0
    where: str = ""  # a sample or a tensor, unless the check is of a whole batch or model

    @property
    def tolerance(self) -> float:
        return max((PART_TOLERANCE if self.where else WHOLE_TOLERANCE) * self.yardstick, FP32_TOLERANCE)

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def summary(parts: Sequence[Check]) -> Check:
    """The figures of the part that is worst for its tolerance, and the place of the first that fails."""
    worst = max(parts, key=lambda part: math.inf if math.isnan(part.error) else part.error / part.tolerance)
    return replace(worst, where=next((part for part in parts if not part.passed), worst).where)


def token_check(name: str, ours: Sequence[Floats], plain: Sequence[Floats], yardstick: float) -> Check:
    """Of each sample's largest error in a log-prob."""
    pairs = enumerate(zip(ours, plain, strict=True))
    return summary([Check(name, float(np.abs(a - b).max()), yardstick, f"sample {i}") for i, (a, b) in pairs])


def token_errors(ours: Sequence[Floats], plain: Sequence[Floats]) -> Floats:
    return np.abs(np.concatenate(ours) - np.concatenate(plain))


def gradient_errors(ours: Mapping[str, Floats | Tensor], plain: Mapping[str, Tensor]) -> dict[str, float]:
    """Relative L2 errors. A gradient below a millionth of the whole is rounding, so that is the floor."""
    floor = 1e-6 * whole_norm(plain.values())
    return {
        name: norm(torch.as_tensor(ours[name]) - grad) / max(norm(grad), floor) if name in ours else math.inf
        for name, grad in plain.items()
        if grad.numel()
    }


def whole_error(errors: Errors, plain: Mapping[str, Tensor]) -> float:
    """The relative L2 error of all gradients as one vector, from those of each."""
    return math.hypot(*(errors[name] * norm(plain[name]) for name in errors)) / whole_norm(plain.values())


def whole_norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*map(norm, tensors))


def norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))
