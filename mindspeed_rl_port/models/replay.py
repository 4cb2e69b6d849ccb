"""The sampler's routes for one rank's share of a micro-batch, and a count of the choices that they change."""

import torch
from torch import Tensor


class Replay:
    """It travels with its micro-batch, so recompute and any pipeline schedule find the right routes."""

    def __init__(self, routes: Tensor, is_real: Tensor) -> None:
        # A whole mini-batch is packed at once, so the routes wait on the host and each layer fetches its own.
        self._routes, self._is_real = routes, is_real
        self.layers = routes.shape[1]
        self.differing = torch.zeros_like(is_real, dtype=torch.int32)  # [row] among this rank's layers
        self._counted: set[int] = set()  # recompute runs a layer twice

    def choose(self, layer: int, own: Tensor, part: int) -> Tensor:
        """`own` is the router's choice, [row, choice], in its part of the rows under sequence parallelism."""
        rows = slice(part * len(own), (part + 1) * len(own))
        replayed = self._routes[rows, layer].contiguous().to(own.device).long()
        chosen = torch.where(self._is_real[rows, None], replayed, own)  # padding has no routes
        if layer not in self._counted:
            self._counted.add(layer)
            self.differing[rows] += (chosen.unsqueeze(2) != own.unsqueeze(1)).all(2).any(1).int()
        return chosen
