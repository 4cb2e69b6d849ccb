"""Training and rollout take turns on a rank's device. Each turn starts when its first call comes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from mindspeed_rl_port.config.schema import Config
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.engine.engine import Engine
from mindspeed_rl_port.engine.offload import Residence
from mindspeed_rl_port.rollout.backend import Backend
from mindspeed_rl_port.rollout.requests import Completion, Request


class Phases:
    def __init__(
        self, config: Config, engines: Mapping[str, Engine], sampler: Backend | None, device: Device
    ) -> None:
        self.residences = {name: Residence(engine) for name, engine in engines.items()}
        self._sampler, self._device = sampler, device
        on_actors_device = "actor" in engines or config.rl.use_integrated_worker
        self._offloaded = config.generate.offloaded if config.on_policy and on_actors_device else ()
        # Roles in another layout are other processes on this device. Neither side hears of the other's
        # turn, so each clears the device whenever its own call ends.
        self._has_neighbours = config.rl.use_integrated_worker and len(engines) < len(config.roles)
        self._sampling = False
        self._make_way()

    @contextmanager
    def training(self, role: str) -> Iterator[Residence]:
        """The caller fetches the parts that it needs."""
        self.leave_rollout()
        # What is offloaded leaves at the next rollout anyway, so the roles that wait make room now.
        for name in self.residences.keys() - {role}:
            self.residences[name].park(*self._offloaded)
        yield self.residences[role]
        self.residences[role].swap_out()
        if not self.residences[role].has_gradient:
            self._make_way()

    def sync_sampler(self) -> None:
        """At the peak the device holds the actor's weights, the sampler's and one bucket."""
        assert self._sampler is not None
        self.leave_rollout()
        actor = self.residences["actor"]
        for residence in self.residences.values():
            residence.park(*(part for part in self._offloaded if residence is not actor or part != "param"))
        self._device.release_memory()
        self._sampler.load(actor.fetch("param").weights())
        actor.park(*self._offloaded)
        self._device.release_memory()
        self._sampling = True

    def generate(self, requests: Sequence[Request], stop_ids: Sequence[int]) -> list[Completion]:
        assert self._sampler is not None
        if not self._sampling:
            self.sync_sampler()
        completions = self._sampler.generate(requests, stop_ids)
        if self._has_neighbours:
            self.leave_rollout()
        return completions

    def leave_rollout(self) -> None:
        if self._sampler is not None and self._sampling:
            self._sampler.sleep()
            self._device.release_memory()
            self._sampling = False

    def _make_way(self) -> None:
        if self._has_neighbours:
            for residence in self.residences.values() if self._sampler is None else ():
                residence.park(*self._offloaded)
            self._device.release_memory()
