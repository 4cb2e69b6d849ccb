"""Under a sliding window, ring ranks exchange only the keys and values within each other's windows."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Halo:
    rows: Tensor  # that this rank sends, in the order of their receivers
    sent: list[int]  # [ring rank] counts
    received: list[int]

    def fetch(self, key: Tensor, value: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
        """This rank's rows, and after them those that it needs from others."""
        keys, values = _exchange(key[self.rows], value[self.rows], self.sent, self.received, group)
        return torch.cat([key, keys]), torch.cat([value, values])

    def give_back(self, d_key: Tensor, d_value: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
        """The gradients of this rank's rows, from those of what `fetch` gave."""
        own = len(d_key) - sum(self.received)
        keys, values = _exchange(d_key[own:], d_value[own:], self.received, self.sent, group)
        return d_key[:own].index_add_(0, self.rows, keys), d_value[:own].index_add_(0, self.rows, values)


def _exchange(
    key: Tensor, value: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
) -> tuple[Tensor, ...]:
    outgoing = torch.stack([key, value], dim=1)
    incoming = outgoing.new_empty(sum(received), *outgoing.shape[1:])
    dist.all_to_all_single(incoming, outgoing, received, sent, group=group)
    return incoming.unbind(1)
