"""The fused operations that a device may offer. They change no parameter's name or shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from mindspeed_rl_port.devices.copies import Order
from mindspeed_rl_port.devices.kernel import Merge


class GroupedGemm(Protocol):
    """Weight i is [outputs, inputs] and serves the next counts[i] rows. There is at least one row."""

    def forward(self, rows: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor: ...

    def rows_gradient(self, grad: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor: ...

    def weight_gradients(self, grad: Tensor, rows: Tensor, counts: list[int]) -> Tensor:
        """Stacked. That of a weight with no rows may hold anything."""


class Softmax(NamedTuple):
    """The head's work on logits [row, column]. Both start with them, the labels' columns and 1 / temperature.

    With x = logit / temperature - peak, `fold` takes and gives the running peak, the sums of exp(x) and of
    x exp(x), and the label's x + peak. `gradient` takes peak, slope, tilt and d_label, and gives
    exp(x) (slope - x tilt), plus d_label at the label. All these are [row, 1].
    """

    fold: Callable[..., tuple[Tensor, ...]]
    gradient: Callable[..., Tensor]


def rebased(mass: Tensor, moment: Tensor, rise: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of exp(x) and of x exp(x), once every x has fallen by `rise`."""
    shrink = (-rise).exp()
    return mass * shrink, (moment - rise * mass) * shrink


@dataclass(frozen=True)
class FusedKernels:
    """None leaves the plain torch code in place."""

    norm: Callable[..., nn.Module] | None = None  # built like nn.RMSNorm(size, eps=, dtype=)
    linears: tuple[Callable[..., nn.Module], Callable[..., nn.Module]] | None = None  # column-, row-parallel
    swiglu: Callable[[Tensor], Tensor] | None = None
    # Takes x [rows, 1, heads, dim], and cos and sin [rows, 1, 1, dim]. Channel i pairs with i + dim / 2,
    # and has the same angle.
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    grouped_gemm: GroupedGemm | None = None
    softmax: Softmax | None = None
    weighted_swiglu: Callable[[Tensor, Tensor], Tensor] | None = None  # times an fp32 weight for each row
    sum_rows: Callable[[Tensor, Tensor], Tensor] | None = None  # of rows[places[token]], with no gradient
    add_product: Callable[[Tensor, Tensor, Tensor], Any] | None = (
        None  # (rows, grad, total): += grad.T @ rows
    )
    fp32_product: Callable[[Tensor, Tensor], Tensor] | None = None  # rows @ weight.T, with no gradient
    chosen_softmax: Callable[[Tensor, Order], Tensor] | None = None
    merge: Merge | None = None
    # The three operations of devices/delta_kernel.py.
    delta_convolution: Callable[[Tensor, Tensor], Tensor] | None = None
    delta_rule: Callable[..., tuple[Tensor, Tensor]] | None = None
    delta_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None = None
    adam: bool = False  # torch has a one-pass Adam for this device


def plain_swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=-1)
    return nn.functional.silu(gate) * up


def plain_weighted_swiglu(
    hidden: Tensor, weights: Tensor, swiglu: Callable[[Tensor], Tensor] = plain_swiglu
) -> Tensor:
    return (swiglu(hidden) * weights.unsqueeze(-1)).to(hidden.dtype)
