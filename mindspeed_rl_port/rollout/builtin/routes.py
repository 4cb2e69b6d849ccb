"""The experts that transformers' model chooses in each pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mindspeed_rl_port.packing.routes import as_routes
from mindspeed_rl_port.packing.sample import Ints


class RouteRecorder:
    """Every family hands its `experts` module the hidden states, the chosen experts and their weights."""

    def __init__(self, model: nn.Module, experts: int) -> None:
        self._experts = experts
        self._chosen: dict[nn.Module, Tensor] = {}  # in the order of the layers
        for path, module in model.named_modules():
            if path.endswith(".experts"):
                module.register_forward_pre_hook(self._record)

    def _record(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        self._chosen[module] = arguments[1]

    def take(self) -> Ints:
        """The routes of the last pass, with a row for each of its tokens."""
        chosen, self._chosen = torch.stack(list(self._chosen.values()), dim=1), {}
        return as_routes(chosen.cpu().numpy(), self._experts)


class RowRoutes:
    """Those of a response's start, which its group may share, and of each token that it has decoded since."""

    def __init__(self, start: Ints) -> None:
        self._start, self._decoded = start, bytearray()  # an array for each token would be mostly overhead

    def add(self, row: Ints) -> None:
        self._decoded += row.tobytes()

    def whole(self) -> Ints:
        decoded = np.frombuffer(self._decoded, self._start.dtype).reshape(-1, *self._start.shape[1:])
        return np.concatenate([self._start, decoded])
