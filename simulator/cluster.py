"""Forked ranks with a simulated device each, which start in a moment."""

import os
from functools import partial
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

    def start(self, factory: Factory, *args: Any, **kwargs: Any) -> WorkerGroup:
        on_device = _OnDevice(factory)
        on_device.kind, on_device.whole_devices = self.device, kwargs.get("whole_devices", 0)
        return super().start(on_device, *args, **kwargs)


class _OnDevice(partial):
    """A partial, since the fork server looks through those for the module to import."""

    kind: str
    whole_devices: int  # of a group whose one rank has several

    def __call__(self, rank: int, world_size: int, init_method: str) -> Any:  # type: ignore[override]
        os.environ["MSRL_SIMULATED_DEVICES"] = str(self.whole_devices or world_size)
        os.environ.pop(VISIBLE[self.kind], None)  # forked ranks are shown no real device
        install(self.kind)
        return super().__call__(rank, world_size, init_method)
