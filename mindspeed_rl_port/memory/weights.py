"""How many weights a rank holds, and the size of each."""

from collections.abc import Sequence
from typing import NamedTuple

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.families.shape import Shape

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
    split = len(layers) * split + dense * 3 * hidden * shape.dense_ffn
    whole = len(layers) * (whole + 2 * hidden) + sparse * shape.experts * hidden
    split += sparse * shape.shared_experts * expert + tables * shape.vocabulary * hidden
    return WeightCounts(whole + split / tensor_size, sparse * shape.experts * expert / expert_ranks)
