"""What a loss is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """The scored tokens of some whole responses, end to end. There is no padding, so there is no mask."""

    output: Tensor  # [token] a log-prob, or a critic's value
    entropy: Tensor  # [token]
    lengths: Tensor  # [response]
    targets: Mapping[str, Tensor]  # each [token]

    @cached_property
    def _owners(self) -> Tensor:
        return torch.repeat_interleave(self.lengths, output_size=len(self.output))

    def sum_per_response(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.lengths)).index_add(0, self._owners, values)

    def mean_per_response(self, values: Tensor) -> Tensor:
        return self.sum_per_response(values) / self.lengths.clamp(min=1)

    def per_token(self, values_per_response: Tensor) -> Tensor:
        return values_per_response[self._owners]


# Returns "loss" and any metrics. Each is a sum weighted by the whole mini-batch's counts, so adding
# them up over micro-batches and ranks gives the same result however the batch was split.
Loss = Callable[[Tokens], dict[str, Tensor]]
