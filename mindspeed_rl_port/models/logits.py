"""The head's logits, one stretch of this rank's vocabulary at a time: in plain torch, or with fused kernels.

x is a logit over the temperature, less its row's peak. Values for each row are [row, 1], in fp32.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_rl_port.devices.compiled import constant
from mindspeed_rl_port.devices.exponential import exp
from mindspeed_rl_port.devices.fused import Softmax, rebased
from mindspeed_rl_port.devices.matmul import operand, product
from mindspeed_rl_port.memory import working_sizes


class Sums(NamedTuple):
    """Over the chunks so far."""

    peak: Tensor
    mass: Tensor  # of exp(x)
    moment: Tensor  # of x exp(x)
    label_logit: Tensor  # 0 until its chunk comes


class _Chunk:
    """Either fold() or gradient() is called, once."""

    _masses: Tensor

    def __init__(self, weight: Tensor, ids: slice, labels: Tensor) -> None:
        self.ids, self.weight, self._places = ids, operand(weight[ids]), labels.unsqueeze(1) - ids.start

    def _label_columns(self) -> tuple[Tensor, Tensor]:
        """A column for each row, and whether it is the label's."""
        columns = self._places.clamp(0, len(self.weight) - 1)
        return columns, columns == self._places

    def other_masses(self) -> Tensor:
        """exp(x), with 0 at the label, after a fold that kept them."""
        columns, has_label = self._label_columns()
        self._masses.scatter_(1, columns, self._masses.gather(1, columns) * ~has_label)
        return self._masses.to(self.weight.dtype)  # only now, since a CPU widens all of bf16 for a scatter


class _PlainChunk(_Chunk):
    def __init__(
        self, weight: Tensor, ids: slice, labels: Tensor, hidden: Tensor, temperature: float
    ) -> None:
        super().__init__(weight, ids, labels)
        self._logits = product(hidden, self.weight.T).float()
        if temperature != 1:
            self._logits.div_(temperature)

    def fold(self, sums: Sums, with_entropy: bool, keep_masses: bool) -> Sums:
        logits, (columns, has_label) = self._logits, self._label_columns()
        label_logit = torch.where(has_label, logits.gather(1, columns), sums.label_logit)
        peak = sums.peak.maximum(logits.amax(1, keepdim=True))
        mass, moment = rebased(sums.mass, sums.moment, peak - sums.peak)
        masses = exp(logits.sub_(peak))
        mass += masses.sum(1, keepdim=True)
        if keep_masses:
            self._masses = masses
        if with_entropy:
            moment += logits.mul_(masses).sum(1, keepdim=True)
        del self._logits
        return Sums(peak, mass, moment, label_logit)

    def gradient(self, peak: Tensor, slope: Tensor, tilt: Tensor | None, d_label: Tensor) -> Tensor:
        """exp(x) (slope - x tilt), plus d_label at the label."""
        shifted, (columns, has_label) = self._logits.sub_(peak), self._label_columns()
        if tilt is not None:
            slope = (shifted * -tilt).add_(slope)
        d_logits = exp(shifted, out=shifted).mul_(slope).scatter_add_(1, columns, d_label * has_label)
        return d_logits.to(self.weight.dtype)


class _FusedChunk(_Chunk):
    def __init__(
        self, weight: Tensor, ids: slice, labels: Tensor, hidden: Tensor, temperature: float, softmax: Softmax
    ) -> None:
        super().__init__(weight, ids, labels)
        logits, width = hidden.new_empty(len(hidden), working_sizes.FUSED_CHUNK_COLUMNS), len(self.weight)
        torch.mm(hidden, self.weight.T, out=logits[:, :width])
        if width < logits.shape[1]:  # the last chunk, and a label beyond it belongs to another rank
            logits[:, width:] = -torch.inf
            self._places.masked_fill_(self._places >= width, -1)
        self._softmax, self._inputs = (
            softmax,
            (logits, self._places, constant(1 / temperature, hidden.device)),
        )

    def fold(self, sums: Sums, with_entropy: bool, keep_masses: bool) -> Sums:
        sums = Sums(*self._softmax.fold(*self._inputs, *sums))
        if keep_masses:
            self._masses = self.gradient(
                sums.peak, torch.ones_like(sums.peak), None, torch.zeros_like(sums.peak)
            )
        return sums

    def gradient(self, peak: Tensor, slope: Tensor, tilt: Tensor | None, d_label: Tensor) -> Tensor:
        tilt = torch.zeros_like(slope) if tilt is None else tilt
        return self._softmax.gradient(*self._inputs, peak, slope, tilt, d_label)[:, : len(self.weight)]


def chunks_of(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, softmax: Softmax | None
) -> Iterator[_PlainChunk | _FusedChunk]:
    most = working_sizes.CHUNK_LOGITS if hidden.is_cpu else working_sizes.ACCELERATOR_CHUNK_LOGITS
    least = working_sizes.MIN_CHUNK_COLUMNS
    plain_size = max(most // max(len(hidden), hidden.shape[1]) // least, 1) * least
    size = working_sizes.FUSED_CHUNK_COLUMNS if softmax else plain_size
    for start in range(0, len(weight), size):
        inputs = weight, slice(start, min(start + size, len(weight))), labels, hidden, temperature
        yield _FusedChunk(*inputs, softmax) if softmax else _PlainChunk(*inputs)
