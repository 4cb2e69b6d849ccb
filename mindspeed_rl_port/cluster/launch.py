"""Decides where a run's groups live, and closes them."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING

from mindspeed_rl_port.cluster import torchrun
from mindspeed_rl_port.cluster.forked import ForkedGroup
from mindspeed_rl_port.cluster.group import Factory, WorkerGroup
from mindspeed_rl_port.cluster.local import LocalGroup
from mindspeed_rl_port.cluster.ray_session import RankNeeds, RaySession, cluster_accelerators, ray_session
from mindspeed_rl_port.cluster.remote import RemoteGroup
from mindspeed_rl_port.cluster.watch import Watch
from mindspeed_rl_port.config.resolve import torchrun_world_size
from mindspeed_rl_port.devices.select import choose_device, is_here
from mindspeed_rl_port.errors import UserError, WorkerDiedError

if TYPE_CHECKING:
    from mindspeed_rl_port.cluster.ray_placement import Slot


class Cluster(ExitStack):
    """Starts groups in this process (the first of one rank) or on Ray."""

    can_restart = True

    def __init__(self, device: str, in_process: bool = True) -> None:
        super().__init__()
        self.device = device
        self.needs = RankNeeds()
        self._may_run_in_process = in_process
        self._ray: RaySession | None = None
        self._slots: dict[WorkerGroup, list[Slot]] = {}
        self._watch: Watch | None = None

    @property
    def is_on_ray(self) -> bool:
        return self._ray is not None

    def watch(self, timeout_s: float, folder: Path, logs: Path) -> None:
        """From now on ranks write to files in `logs`, and a call that takes over `timeout_s` ends the run.

        `folder` is an empty one that the ranks can reach too.
        """
        self._watch = Watch(timeout_s, folder, logs, "")

    def start(
        self,
        factory: Factory,
        size: int,
        share_with: WorkerGroup | None = None,
        name: str = "",
        whole_devices: int = 0,
    ) -> WorkerGroup:
        """A group of `size` ranks, on the devices of `share_with` as far as they go, or on its own.

        `name` tells its logs from those of the other groups. With `whole_devices` it is a RemoteGroup of one
        rank, which has so many devices to itself, and whose start is a call that has begun.
        """
        if watch := self._watch:
            watch = replace(watch, stacks=Path(mkdtemp(dir=watch.stacks)), log_prefix=name and f"{name}_")
        if whole_devices:
            assert size == 1 and not share_with
            return self.enter_context(self._start_apart(factory, whole_devices, watch))
        return self.enter_context(self._start(factory, size, share_with, watch))

    def stop_groups(self) -> None:
        """Ends every group and a private Ray. The cluster can then start groups as if it were new."""
        with suppress(WorkerDiedError):
            self.close()
        self._ray, self._watch, self._slots = None, None, {}

    def _start(
        self, factory: Factory, size: int, share_with: WorkerGroup | None, watch: Watch | None
    ) -> WorkerGroup:
        group: WorkerGroup
        if size == 1 and self._may_run_in_process and not (self._slots or self.needs.processes):
            group = LocalGroup(factory, watch)
            self._slots[group] = []
            return group
        self._ray = self._ray or self.enter_context(ray_session())
        # These import Ray, which one-rank runs do without, and which ray_session prepares for.
        from mindspeed_rl_port.cluster.ray_group import RayGroup
        from mindspeed_rl_port.cluster.ray_placement import reserve

        for slots in self._slots.values():
            if not slots:  # Ray must learn that this process holds a device, or it would give that one away
                slots += reserve(self._ray, self.device, 1, self, on_this_node=True)
        shared = self._slots[share_with] if share_with else ()
        group = RayGroup(self._ray, self.device, factory, size, shared, self.needs, watch)
        self._slots[group] = group.slots
        return group

    def _start_apart(self, factory: Factory, devices: int, watch: Watch | None) -> RemoteGroup:
        from mindspeed_rl_port.cluster.ray_group import RayGroup

        assert self._ray, "the trainer's ranks come first"
        return RayGroup(self._ray, self.device, factory, 1, (), self.needs, watch, devices)


class TorchrunCluster(Cluster):
    """Holds one group, on torchrun's processes."""

    can_restart = False  # processes are torchrun's to start

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._followers_waiting = True
        self.callback(self._dismiss_followers)

    def _dismiss_followers(self) -> None:
        if self._followers_waiting:
            torchrun.dismiss_followers()

    def _start(
        self, factory: Factory, size: int, share_with: WorkerGroup | None, watch: Watch | None
    ) -> WorkerGroup:
        if not self._followers_waiting:
            raise UserError(
                "This run needs more than one group of workers, and torchrun's processes can hold only one. "
                "Launch it with `python`, which uses Ray."
            )
        if size != torchrun_world_size():
            raise UserError(
                f"torchrun started {torchrun_world_size()} processes, but the run needs {size} ranks. "
                "Change `--nproc-per-node` or `rl_config.actor_resource.num_npus`."
            )
        self._followers_waiting = False
        return torchrun.TorchrunGroup(factory, size, watch)


class ForkedCluster(Cluster):
    """Forks every group on the CPU, however this process was launched."""

    def __init__(self, timeout_s: float | None = None) -> None:
        super().__init__("cpu")
        self._timeout_s = timeout_s

    def _start(
        self, factory: Factory, size: int, share_with: WorkerGroup | None, watch: Watch | None
    ) -> WorkerGroup:
        return ForkedGroup(factory, size, watch, self._timeout_s)

    def _start_apart(self, factory: Factory, devices: int, watch: Watch | None) -> RemoteGroup:
        return ForkedGroup(factory, 1, watch, self._timeout_s, waits=False)


def open_cluster(requested: str) -> Cluster:
    """For `megatron_training.device`. A controller on a node without that device keeps no rank itself."""
    if torchrun_world_size():
        return TorchrunCluster(choose_device(requested))
    kind = choose_device(requested, cluster_accelerators)
    return Cluster(kind, in_process=is_here(kind))
