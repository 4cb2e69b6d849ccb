"""Decides where a run's groups live, and closes them."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Self

from mindspeed_rl_port.cluster import torchrun
from mindspeed_rl_port.cluster.forked import ForkedGroup
from mindspeed_rl_port.cluster.group import Factory, WorkerGroup
from mindspeed_rl_port.cluster.local import LocalGroup
from mindspeed_rl_port.cluster.ray_session import RankNeeds, RaySession, ray_session
from mindspeed_rl_port.cluster.watch import Watch, Watched
from mindspeed_rl_port.errors import UserError, WorkerDiedError

if TYPE_CHECKING:
    from mindspeed_rl_port.cluster.ray_placement import Slot


class Cluster:
    """Starts groups on torchrun's processes, in this process (the first of one rank), or on Ray."""

    def __init__(self, device: str, in_process: bool = True) -> None:
        self.device = device
        self.needs = RankNeeds()
        self._may_run_in_process = in_process
        self._groups = ExitStack()
        self._connection = ExitStack()
        self._in_process: WorkerGroup | None = None
        self._ray: RaySession | None = None
        self._slots: dict[WorkerGroup, list[Slot]] = {}
        self._followers_waiting = torchrun.is_launched()
        self.can_restart = not torchrun.is_launched()  # there, processes are torchrun's to start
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
        self, factory: Factory, size: int, share_with: WorkerGroup | None = None, name: str = ""
    ) -> WorkerGroup:
        """A group of `size` ranks, on the devices of `share_with` as far as they go, or on its own.

        `name` tells its logs from those of the other groups.
        """
        if self._watch:
            stacks = Path(mkdtemp(dir=self._watch.stacks))
            factory = Watched(factory, replace(self._watch, stacks=stacks, log_prefix=name and f"{name}_"))
        return self._groups.enter_context(self._start(factory, size, share_with))

    def stop_groups(self) -> None:
        """Ends every group and a private Ray. The cluster can then start groups as if it were new."""
        with suppress(WorkerDiedError), self._connection:
            self._groups.close()
        self._in_process, self._ray, self._watch, self._slots = None, None, None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._connection, self._groups:
            if self._followers_waiting:
                torchrun.dismiss_followers()

    def _start(self, factory: Factory, size: int, share_with: WorkerGroup | None) -> WorkerGroup:
        if torchrun.is_launched():
            return self._start_under_torchrun(factory, size)
        if size == 1 and self._may_run_in_process and self._in_process is None and self._ray is None:
            self._in_process = LocalGroup(factory)
            return self._in_process
        return self._start_on_ray(factory, size, share_with)

    def _start_under_torchrun(self, factory: Factory, size: int) -> WorkerGroup:
        if not self._followers_waiting:
            raise UserError(
                "This run needs more than one group of workers, and torchrun's processes can hold only one. "
                "Launch it with `python`, which uses Ray."
            )
        if size != torchrun.world_size():
            raise UserError(
                f"torchrun started {torchrun.world_size()} processes, but the run needs {size} ranks. "
                "Change `--nproc-per-node` or `rl_config.actor_resource.num_npus`."
            )
        self._followers_waiting = False
        return torchrun.TorchrunGroup(factory)

    def _start_on_ray(self, factory: Factory, size: int, share_with: WorkerGroup | None) -> WorkerGroup:
        if self._ray is None:
            self._ray = self._connection.enter_context(ray_session())
        # These import Ray, which one-rank runs do without, and which ray_session prepares for.
        from mindspeed_rl_port.cluster.ray_group import RayGroup
        from mindspeed_rl_port.cluster.ray_placement import reserve

        if self._in_process is not None and self._in_process not in self._slots:
            # Ray must learn that this process holds a device, or it would give that one to the next group.
            self._slots[self._in_process] = reserve(
                self._ray, self.device, 1, self._connection, on_this_node=True
            )
        shared = self._slots[share_with] if share_with else ()
        group = RayGroup(self._ray, self.device, factory, size, shared, self.needs)
        self._slots[group] = group.slots
        return group


class ForkedCluster(Cluster):
    """Forks every group on the CPU, however this process was launched."""

    def __init__(self, timeout_s: float | None = None) -> None:
        super().__init__("cpu")
        self._timeout_s = timeout_s
        self._followers_waiting, self.can_restart = False, True

    def _start(self, factory: Factory, size: int, share_with: WorkerGroup | None) -> WorkerGroup:
        return ForkedGroup(factory, size, self._timeout_s)
