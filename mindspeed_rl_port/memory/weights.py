"""How many weights a rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

from mindspeed_rl_port.config.shape import Shape


class Weights(NamedTuple):
    """Counts. Routed experts stand apart, since they are spread over other ranks than the rest."""

    common: float
    experts: float

    @property
    def total(self) -> float:
        return self.common + self.experts


def count_weights(
    shape: Shape, layers: Sequence[int], tables: int, tensor_size: int = 1, expert_ranks: int = 1
) -> Weights:
    """`tables` counts the embedding and the LM head."""
    hidden, heads = shape.hidden, shape.heads
    if shape.latent_attention:
        split = heads * (
            (shape.query_rank or hidden) * (shape.plain_dim + shape.rotary_dim)
            + shape.kv_rank * (shape.plain_dim + shape.value_dim)
            + shape.value_dim * hidden
        )
        whole = hidden * (shape.query_rank + shape.kv_rank + shape.rotary_dim)
    else:
        # vLLM repeats KV heads when there are fewer of them than ranks.
        split, whole = 2 * hidden * shape.head_dim * (heads + max(shape.kv_heads, tensor_size)), 0
    dense = sum(shape.is_dense[layer] for layer in layers)
    sparse, expert = len(layers) - dense, 3 * hidden * shape.expert_ffn
    split = (
        len(layers) * split + dense * 3 * hidden * shape.dense_ffn + sparse * shape.shared_experts * expert
    )
    whole = len(layers) * (whole + 2 * hidden) + sparse * shape.experts * hidden
    split += tables * shape.vocabulary * hidden
    return Weights(whole + split / tensor_size, sparse * shape.experts * expert / expert_ranks)
