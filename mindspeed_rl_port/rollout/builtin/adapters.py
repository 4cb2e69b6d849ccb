"""LoRA in the built-in sampler. Adapters are never merged, since bf16 would round a small update away."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_rl_port.config.schema.role import LoraConfig
from mindspeed_rl_port.devices.matmul import multiplying_dtype
from mindspeed_rl_port.families.lora import adapter_shapes, factor_name
from mindspeed_rl_port.families.shape import Shape

Multiply = Callable[[Tensor], Tensor]


class Adapters:
    """Without targets it adds nothing."""

    def __init__(self, shape: Shape, lora: LoraConfig, dtype: torch.dtype, device: torch.device) -> None:
        self._lora, self._dtype, self._stacks = lora, dtype, shape.stacks
        self._zeros = partial(torch.zeros, dtype=multiplying_dtype(dtype, device), device=device)
        self._shapes = adapter_shapes(shape, lora.lora_target_modules, lora.lora_r)
        self.tensors: list[Tensor] = []
        self.factors: dict[str, Tensor] = {}  # views of those, under PEFT's names

    def added_to(self, multiply: Multiply, outputs: Mapping[str, int]) -> Multiply:
        """`multiply` gives these modules' outputs side by side. All their adapters take two more products."""
        adapted = [module for module in outputs if factor_name(module, "A") in self._shapes]
        if not adapted:
            return multiply
        rank, inputs = self._shapes[factor_name(adapted[0], "A")]
        a, b = (
            self._zeros(len(adapted) * rank, inputs),
            self._zeros(sum(outputs.values()), len(adapted) * rank),
        )
        self.tensors += [a, b]
        rows_of = dict(zip(outputs, b.split([*outputs.values()]), strict=True))
        for number, module in enumerate(adapted):
            own = slice(number * rank, (number + 1) * rank)
            self.factors |= {
                factor_name(module, "A"): a[own],
                factor_name(module, "B"): rows_of[module][:, own],
            }
        return partial(_with_low_rank, multiply, a.T, b.T, self._lora.scale, self._dtype)

    def add_to_experts(self, path: str, experts: Any) -> None:
        """transformers holds a layer's experts in two tensors, with no module for each."""
        if not any(name.startswith(f"{path}.") for name in self._shapes):
            return
        layers = (self._of_experts(path, experts, name) for name in ("gate_up_proj", "down_proj"))
        experts.forward = partial(_through_experts, list(zip(*layers, strict=True)), experts._apply_gate)

    def _of_experts(self, path: str, experts: Any, name: str) -> Iterator[Multiply]:
        (parts, transposed, _), biases = self._stacks[name], getattr(experts, f"{name}_bias", None)
        weights = getattr(experts, name).detach()
        for number, weight in enumerate(weights.mT if transposed else weights):
            bias = None if biases is None else biases.detach()[number]
            modules = (f"{path}.{number}.{part.removesuffix('.weight')}" for part in parts)
            widths = dict.fromkeys(modules, len(weight) // len(parts))
            yield self.added_to(partial(nn.functional.linear, weight=weight, bias=bias), widths)


def _with_low_rank(
    multiply: Multiply, a: Tensor, b: Tensor, scale: float, dtype: torch.dtype, rows: Tensor
) -> Tensor:
    """Where a CPU computes bf16 in fp32, this rounds like the trainer, which loses part of a tiny update."""
    output = multiply(rows).to(dtype).to(rows.dtype)
    output.view(-1, output.shape[-1]).addmm_(rows.reshape(-1, len(a)) @ a, b, alpha=scale)
    return output.to(dtype).to(rows.dtype)


def _through_experts(
    experts: list[tuple[Multiply, ...]],
    activation: Multiply,
    hidden: Tensor,
    chosen: Tensor,
    gates: Tensor,
) -> Tensor:
    """`chosen` and `gates` are [token, choice]. Sorting them takes one wait for the device in a layer."""
    numbers, order = chosen.flatten().sort(stable=True)
    counts = numbers.bincount(minlength=len(experts)).tolist()
    tokens, weights = (order // chosen.shape[1]).split(counts), gates.flatten()[order, None].split(counts)
    total = torch.zeros_like(hidden)
    for (gate_up, down), rows, weight in zip(experts, tokens, weights, strict=True):
        if len(rows):
            total.index_add_(0, rows, (down(activation(gate_up(hidden[rows]))) * weight).to(total.dtype))
    return total
