"""Which of a model's linear layers `lora_target_modules` adapts, and the tensors that this adds.

A tensor is named as in PEFT's files, less their prefix: model.layers.0.self_attn.q_proj.lora_A.weight.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.families.tensors import COLUMNS, ROWS, WHOLE, WeightMapping, WeightTable

ALL_LINEAR = "all-linear"


class Adapted(NamedTuple):
    """The Hugging Face modules of one Megatron linear that have an adapter."""

    modules: tuple[str, ...]
    shares_a: bool  # the target names the fused layer


def factor_name(module: str, factor: str) -> str:
    return f"{module}.lora_{factor}.weight"


def is_factor(name: str) -> bool:
    return name.endswith((factor_name("", "A"), factor_name("", "B")))


def linears(shape: Shape) -> dict[str, tuple[str, ...]]:
    """Each Megatron linear that some layer has, with its Hugging Face modules. {} is an expert's number."""
    present = {module for layer in range(shape.layers) for module in shape.linear_sizes(layer)}
    modules = {
        key.removesuffix(".weight"): tuple(part.removesuffix(".weight") for part in mapping.parts)
        for key, mapping in shape.tensors().items()
    }
    return {linear: parts for linear, parts in modules.items() if parts[0] in present}


def names_module(target: str, module: str) -> bool:
    """As in PEFT, a target is the end of a module's name. It leaves out an expert's number."""
    return f".{module}".replace(".local_experts", "").replace(".{}", "").endswith(f".{target}")


def adapted_linears(shape: Shape, targets: Sequence[str]) -> dict[str, Adapted]:
    adapted = {}
    for linear, parts in linears(shape).items():
        if any(names_module(target, linear) for target in targets):
            adapted[linear] = Adapted(parts, shares_a=True)
        elif chosen := [p for p in parts if any(t == ALL_LINEAR or names_module(t, p) for t in targets)]:
            adapted[linear] = Adapted(tuple(chosen), shares_a=False)
    return adapted


def adapter_table(shape: Shape, targets: Sequence[str]) -> WeightTable:
    """TP cuts the factor on the side where it cuts the weight. A shared A has its first module's name."""
    table, weights = {}, shape.tensors()
    for linear, (modules, shares_a) in adapted_linears(shape, targets).items():
        weight = weights[f"{linear}.weight"]
        split, sections = weight.split, weight.sections if weight.parts[0] == f"{modules[0]}.weight" else ()
        a, b = (tuple(factor_name(module, factor) for module in modules) for factor in "AB")
        a_split, b_split = (split if split == side else WHOLE for side in (COLUMNS, ROWS))
        table[f"{linear}.adapter.a"] = WeightMapping(a[:1] if shares_a else a, a_split)
        table[f"{linear}.adapter.b"] = WeightMapping(b, b_split, sections=sections)
    return table


def adapter_shapes(shape: Shape, targets: Sequence[str], rank: int) -> dict[str, tuple[int, int]]:
    """Every tensor that PEFT would store, so a shared A is here once for each module."""
    shapes: dict[str, tuple[int, int]] = {}
    for sizes, _ in _in_every_layer(shape, targets):
        for module, (outputs, inputs) in sizes.items():
            shapes |= {factor_name(module, "A"): (rank, inputs), factor_name(module, "B"): (outputs, rank)}
    return shapes


def repeated_factors(shape: Shape, targets: Sequence[str]) -> dict[str, str]:
    """Each A that is not a weight of its own, with the name of the one that it repeats."""
    repeats: dict[str, str] = {}
    for sizes, shares_a in _in_every_layer(shape, targets):
        first, *others = (factor_name(module, "A") for module in sizes)
        repeats |= dict.fromkeys(others if shares_a else (), first)
    return repeats


def _in_every_layer(
    shape: Shape, targets: Sequence[str]
) -> Iterator[tuple[dict[str, tuple[int, int]], bool]]:
    adapted = adapted_linears(shape, targets).values()
    for layer in range(shape.layers):
        sizes = shape.linear_sizes(layer)
        for modules, shares_a in (linear for linear in adapted if linear.modules[0] in sizes):
            for expert in range(shape.experts if "{}" in modules[0] else 1):
                yield {f"model.layers.{layer}.{m.format(expert)}": sizes[m] for m in modules}, shares_a
