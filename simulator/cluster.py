"""Forked ranks with a simulated device each, which start in a moment."""

import os
from dataclasses import dataclass
from typing import Any

from mindspeed_rl_port.cluster.group import Factory, WorkerGroup
from mindspeed_rl_port.cluster.launch import ForkedCluster
from simulator.driver import VISIBLE
from simulator.install import install


class SimulatedCluster(ForkedCluster):
    """This process keeps its own torch as it is."""

    def __init__(self, kind: str, timeout_s: float | None = None) -> None:
        super().__init__(timeout_s)
        self.device = kind

    def start(self, factory: Factory, size: int, share_with: WorkerGroup | None = None) -> WorkerGroup:
        return super().start(_OnDevice(factory, self.device), size, share_with)


@dataclass(frozen=True)
class _OnDevice:
    func: Factory
    kind: str

    def __call__(self, rank: int, world_size: int, init_method: str) -> Any:
        os.environ["MSRL_SIMULATED_DEVICES"] = str(world_size)
        os.environ.pop(VISIBLE[self.kind], None)  # forked ranks are shown no real device
        install(self.kind)
        return self.func(rank, world_size, init_method)
