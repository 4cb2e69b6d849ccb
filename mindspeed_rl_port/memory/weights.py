"""How many weights a rank holds, and the size of each."""

from collections.abc import Sequence
from typing import NamedTuple

from mindspeed_rl_port.config.schema.role import LoraConfig, RoleConfig
from mindspeed_rl_port.families.lora import adapted_linears
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.families.tensors import COLUMNS, ROWS

FP32 = 4


def value_bytes(role: RoleConfig) -> int:
    return 2 if role.bf16 else FP32


class WeightCounts(NamedTuple):
    """Routed experts stand apart, since they are spread over other ranks than the rest."""

    common: float
    experts: float

    @property
    def total(self) -> float:
        return self.common + self.experts


def count_weights(
    shape: Shape, layers: Sequence[int], tables: int, tensor_size: int = 1, expert_ranks: int = 1
) -> WeightCounts:
    """`tables` counts the embedding and the LM head."""
    hidden, (split, whole) = shape.hidden, shape.attention_weights(tensor_size)
    dense = sum(shape.is_dense[layer] for layer in layers)
    sparse, expert = len(layers) - dense, 3 * hidden * shape.expert_ffn
    deltas = [layer for layer in layers if shape.kinds[layer] == "delta"]
    attending = len(layers) - len(deltas)
    split = attending * split + dense * 3 * hidden * shape.dense_ffn
    split += sum(rows * columns for layer in deltas for rows, columns in shape.mixer_sizes(layer).values())
    split += len(deltas) * shape.delta.conv_channels * shape.delta.conv_width if shape.delta else 0
    whole = attending * whole + len(layers) * 2 * hidden + sparse * shape.experts * hidden
    split += sparse * 3 * hidden * shape.shared_ffn + tables * shape.vocabulary * hidden
    return WeightCounts(whole + split / tensor_size, sparse * shape.experts * expert / expert_ranks)


def count_adapters(
    shape: Shape,
    lora: LoraConfig,
    layers: Sequence[int],
    tensor_size: int = 1,
    expert_ranks: int = 1,
    expert_tensor_size: int = 1,
    as_sent: bool = False,
) -> WeightCounts:
    """TP cuts one factor of each. `as_sent` repeats a fused layer's A for each module, as PEFT does."""
    if not lora.lora_target_modules:
        return WeightCounts(0, 0)
    common = experts = 0.0
    tensors, adapted = shape.tensors(), adapted_linears(shape, lora.lora_target_modules)
    for sizes in map(shape.linear_sizes, layers):
        for linear, (modules, shares_a) in adapted.items():
            if modules[0] not in sizes:
                continue
            is_routed, split = "{}" in linear, tensors[f"{linear}.weight"].split
            ranks = expert_tensor_size if is_routed else tensor_size
            a = sizes[modules[0]][1] * (1 if shares_a and not as_sent else len(modules))
            b = sum(sizes[module][0] for module in modules)
            held = lora.lora_r * (
                a / (ranks if split == COLUMNS else 1) + b / (ranks if split == ROWS else 1)
            )
            if is_routed:
                experts += held * shape.experts * expert_tensor_size / expert_ranks
            else:
                common += held
    return WeightCounts(common, experts)


def sent_adapter_bytes(shape: Shape, role: RoleConfig) -> float:
    """Of a sync, and of adapter/."""
    return count_adapters(shape, role.lora, range(shape.layers), as_sent=True).total * value_bytes(role)
