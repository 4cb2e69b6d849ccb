"""LoRA on a transformers model as the paper gives it, so that `msrl verify` needs no PEFT."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from mindspeed_rl_port.config.schema.role import LoraConfig
from mindspeed_rl_port.families.lora import factor_name
from mindspeed_rl_port.models.architecture import Shapes
from mindspeed_rl_port.models.shards import Reader


def random_adapters(shapes: Shapes, lora: LoraConfig) -> Reader:
    """A run starts with B at zero, where A has no gradient to compare. These add a tenth of their input."""
    return partial(_random_factor, shapes, lora.scale)


def _random_factor(shapes: Shapes, scale: float, name: str, index: tuple[slice, ...]) -> Tensor:
    values = torch.randn(shapes[name], generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    gain = 0.1 / scale if name.endswith(factor_name("", "B")) else 1.0
    return (values * gain * values.shape[1] ** -0.5)[index]


class WithAdapters(TorchFunctionMode):
    """Adds scale * B A x to each product with an adapted weight.

    transformers has no module for an expert's projections, so a weight is known by its place in memory.
    """

    def __init__(self, weights: Mapping[str, Tensor], factors: Mapping[str, Tensor], scale: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scale, self._factors = scale, {}
        for name, weight in weights.items():
            a, b = (factor_name(name.removesuffix(".weight"), factor) for factor in "AB")
            if b in factors:
                self._factors[_place(weight)] = factors[a].to(weight.dtype), factors[b].to(weight.dtype)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **(kwargs or {}))
        if function not in (linear, Tensor.matmul) or not self._factors or args[1].ndim != 2:
            return output
        rows, weight = args[0], args[1] if function is linear else args[1].T
        parts = [weight] if _place(weight) in self._factors else weight.chunk(2)  # an expert's gate and up
        pieces = list(output.chunk(len(parts), dim=-1))
        for number, part in enumerate(parts):
            if factors := self._factors.get(_place(part)):
                pieces[number] = pieces[number] + self._scale * linear(linear(rows, factors[0]), factors[1])
        return torch.cat(pieces, dim=-1)


def _place(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), len(weight)
