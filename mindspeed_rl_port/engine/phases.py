"""Training and rollout take turns on a rank's device. Each turn starts when its first call comes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.engine.engine import Engine
from mindspeed_rl_port.engine.offload import Offloader
from mindspeed_rl_port.rollout.backend import Assignment, Backend, Progress


class Phases:
    def __init__(
        self,
        config: Config,
        engines: Mapping[str, Callable[[], Engine]],
        sampler: Backend | None,
        device: Device,
    ) -> None:
        """It builds the engines itself, since they may not fit the device together."""
        self._sampler, self._device = sampler, device
        on_actors_device = "actor" in engines or config.rl.use_integrated_worker
        self._offloaded = config.generate.offloaded if config.on_policy and on_actors_device else ()
        # Roles in another layout are other processes on this device. Neither side hears of the other's
        # turn, so each clears the device whenever its own call, or round of sampling, ends.
        self._has_neighbours = config.rl.use_integrated_worker and len(engines) < len(config.roles)
        self._sampling = False
        self._cut_short: dict[int, Progress] = {}  # by the sampler's sleep, and not yet handed back
        self.needs_sync = False  # the actor has taken a step since the last one
        self.offloaders: dict[str, Offloader] = {}
        for name, build in engines.items():
            self._offload_all_but(name)
            self.offloaders[name] = Offloader(build())
        self._make_way()

    @contextmanager
    def training(self, role: str) -> Iterator[Offloader]:
        """The caller moves the parts that it needs to the device."""
        self.leave_rollout()
        self._offload_all_but(role)
        yield self.offloaders[role]
        self.offloaders[role].swap_out()
        if not self.offloaders[role].has_gradient:
            self._make_way()

    def sync_sampler(self) -> None:
        """At the peak the device holds the actor's weights, the sampler's and one bucket."""
        assert self._sampler is not None
        self.leave_rollout()
        actor = self.offloaders["actor"]
        self._offload_all_but("actor")
        actor.move_to_host(*(part for part in self._offloaded if part != "param"))
        self._device.release_memory()
        self._sampler.load(actor.move_to_device("param").weights())
        actor.move_to_host(*self._offloaded)
        self._device.release_memory()
        self._sampling, self.needs_sync = True, False

    def generate(self, assignments: Sequence[Assignment], stop_ids: Sequence[int]) -> dict[int, Progress]:
        assert self._sampler is not None
        if not self._sampling:
            assert not self.needs_sync, "the weights that the sampler had are gone: load new ones"
            self.sync_sampler()
        return self._hand_back() | self._sampler.step(assignments, stop_ids)

    def pause_sampler(self) -> dict[int, Progress]:
        self.leave_rollout()
        return self._hand_back()

    def end_round(self) -> None:
        if self._has_neighbours:
            self.leave_rollout()
        elif self._sampler is not None and self._sampling:
            self._sampler.abort()
        self._cut_short = {}

    def leave_rollout(self) -> None:
        if self._sampler is not None and self._sampling:
            self._cut_short |= self._sampler.abort()
            self._sampler.sleep()
            self._device.release_memory()
            self._sampling = False

    def _hand_back(self) -> dict[int, Progress]:
        cut_short, self._cut_short = self._cut_short, {}
        return cut_short

    def _offload_all_but(self, role: str) -> None:
        """What is offloaded leaves at the next rollout anyway, so the roles that wait make room now."""
        for name, offloader in self.offloaders.items():
            if name != role:
                offloader.move_to_host(*self._offloaded)

    def _make_way(self) -> None:
        if self._has_neighbours:
            for offloader in self.offloaders.values() if self._sampler is None else ():
                offloader.move_to_host(*self._offloaded)
            self._device.release_memory()
