"""How far a result is from the reference, and how far it may be.

In fp32 the tolerance is fixed. In bf16 it is a multiple of the yardstick, which is the error that
transformers itself makes in bf16, with the same weights and tokens.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mindspeed_rl_port.packing.sample import Floats

FP32_TOLERANCE = 1e-4
# In yardsticks. One token's or one tensor's error varies more by chance than that of a whole batch or model.
WHOLE_TOLERANCE, PART_TOLERANCE = 2.0, 4.0
Errors = Mapping[str, float]


@dataclass(frozen=True)
class Check:
    name: str
    error: float  # of the item that is worst for its tolerance
    tolerance: float
    where: str = ""  # the first item above its tolerance, or else the worst
    yardstick: float | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def fp32_check(name: str, errors: Errors) -> Check:
    return _worst(name, errors, dict.fromkeys(errors, FP32_TOLERANCE), {})


def bf16_check(name: str, errors: Errors, yardsticks: Errors, multiple: float) -> Check:
    tolerances = {item: max(multiple * yardsticks[item], FP32_TOLERANCE) for item in errors}
    return _worst(name, errors, tolerances, yardsticks)


def _worst(name: str, errors: Errors, tolerances: Errors, yardsticks: Errors) -> Check:
    errors = {item: math.inf if math.isnan(error) else error for item, error in errors.items()}
    worst = max(errors, key=lambda item: errors[item] / tolerances[item])
    first = next((item for item in errors if errors[item] > tolerances[item]), worst)
    return Check(name, errors[worst], tolerances[worst], first, yardsticks.get(worst))


def worst_tokens(ours: Sequence[Floats], plain: Sequence[Floats]) -> dict[str, float]:
    """Each sample's largest error in a log-prob."""
    pairs = enumerate(zip(ours, plain, strict=True))
    return {f"sample {index}": float(np.abs(a - b).max()) for index, (a, b) in pairs}


def mean_token(ours: Sequence[Floats], plain: Sequence[Floats]) -> float:
    return float(np.abs(np.concatenate(ours) - np.concatenate(plain)).mean())


def gradient_errors(ours: Mapping[str, Floats | Tensor], plain: Mapping[str, Tensor]) -> dict[str, float]:
    """Relative L2 errors. A gradient below a millionth of the whole is rounding, so that is the floor."""
    floor = 1e-6 * math.hypot(*map(norm, plain.values()))
    return {
        name: norm(torch.as_tensor(ours[name]) - grad) / max(norm(grad), floor) if name in ours else math.inf
        for name, grad in plain.items()
        if grad.numel()
    }


def whole_error(errors: Errors, plain: Mapping[str, Tensor]) -> float:
    """The relative L2 error of all gradients as one vector, from those of each."""
    norms = {name: norm(plain[name]) for name in errors}
    return math.hypot(*(errors[name] * norms[name] for name in errors)) / math.hypot(*norms.values())


def norm(values: Tensor | ArrayLike) -> float:
    return float(torch.linalg.vector_norm(torch.as_tensor(values), dtype=torch.float64))
