"""Ranks as Ray actors, one to a slot."""

import os
import pickle
import socket
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from mindspeed_rl_port.cluster.group import LOOPBACK_ENVIRONMENT, Factory, file_store, import_path
from mindspeed_rl_port.cluster.ray_placement import ACCELERATORS, Slot, reserve, share
from mindspeed_rl_port.cluster.ray_session import RankNeeds, RaySession
from mindspeed_rl_port.cluster.remote import Failure, Rank, RemoteGroup
from mindspeed_rl_port.errors import RunError, WorkerDiedError
from mindspeed_rl_port.signals import leave_to_controller

DEVICE_SHARE = 0.1  # only Ray's bookkeeping: up to ten groups fit on a device, and each may use all of it
LONGEST_INLINE_REQUEST = 64 * 2**10  # bytes


class RayRank(Rank):
    """Starts without a number, which depends on the device that Ray gives it."""

    def __init__(self, working_directory: str, address: str) -> None:
        super().__init__(rank=-1)
        leave_to_controller()
        os.environ.setdefault("VLLM_HOST_IP", address)
        if os.path.isdir(working_directory):  # another node may lack it, and absolute paths still work
            os.chdir(working_directory)

    def take_device(self, device: str) -> int:
        """Points LOCAL_RANK at this rank's device, and returns the device's number on its node."""
        resource, variable = ACCELERATORS[device]
        # Where the user lists the visible devices, this is an entry of that list, and may be a UUID.
        (ours,) = ray.get_runtime_context().get_accelerator_ids()[resource]
        visible = os.environ.get(variable)
        index = visible.split(",").index(ours) if visible else int(ours)
        os.environ["LOCAL_RANK"] = str(index)
        return int(ours) if ours.strip().isdecimal() else index

    def become(self, rank: int) -> None:
        self._rank = rank

    def free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return int(probe.getsockname()[1])


class RayGroup(RemoteGroup):
    """Uses the slots in `shared` first, and reserves what more it needs."""

    def __init__(
        self,
        session: RaySession,
        device: str,
        factory: Factory,
        size: int,
        shared: Sequence[Slot] = (),
        needs: RankNeeds | None = None,
    ) -> None:
        self._session = session
        self._device = device
        self._needs = needs or RankNeeds()
        self._prepare = self._needs.prepare
        self.slots = list(shared[:size])
        self._actors: list[Any] = []
        self._replies: dict[int, Future[bytes]] = {}
        super().__init__(factory, size)

    def _start_ranks(self, cleanup: ExitStack) -> str:
        self.slots = share(self.slots, cleanup)
        if len(self.slots) < self.size:
            self.slots += reserve(
                self._session,
                self._device,
                self.size - len(self.slots),
                cleanup,
                together=self._needs.together,
            )
        known = {node["NodeID"]: node for node in ray.nodes()}
        nodes = [known[slot.node_id] for slot in self.slots]
        all_here = {slot.node_id for slot in self.slots} == {ray.get_runtime_context().get_node_id()}
        # Several nodes that are all on loopback are one machine too.
        all_here |= {node["NodeManagerAddress"] for node in nodes} <= {"127.0.0.1", "::1"}
        store = cleanup.enter_context(file_store()) if all_here else None
        cleanup.callback(self._end_ranks)
        for rank in range(self.size):
            self._actors.append(self._start_rank(rank, self._environment(rank, nodes), nodes[rank]))
        if self._device in ACCELERATORS:
            self._sort_by_device()
        self._results([actor.become.remote(rank) for rank, actor in enumerate(self._actors)])
        return store or self._tcp_store(nodes[0]["NodeManagerAddress"])

    def _sort_by_device(self) -> None:
        """Ray hands out a node's devices in any order. Collectives and network rails count on theirs."""
        devices = self._results([actor.take_device.remote(self._device) for actor in self._actors])
        order = in_device_order([slot.node_id for slot in self.slots], devices)
        self.slots, self._actors = [self.slots[i] for i in order], [self._actors[i] for i in order]

    def _environment(self, rank: int, nodes: list[dict[str, Any]]) -> dict[str, str]:
        neighbours = [other for other, node in enumerate(nodes) if node is nodes[rank]]
        threads = max(1, int(nodes[rank]["Resources"]["CPU"]) // len(neighbours))
        one_machine = len({node["NodeManagerAddress"] for node in nodes}) == 1
        return {
            **self._session.worker_environment,
            **(LOOPBACK_ENVIRONMENT if one_machine else {}),
            "PYTHONPATH": import_path(),
            "PYTHONUNBUFFERED": "1",  # C's output too, which a crash would lose
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
            **self._needs.environment,
            **_every_device_visible(self._device),
            "LOCAL_RANK": str(neighbours.index(rank)),
        }

    def _start_rank(self, rank: int, variables: dict[str, str], node: dict[str, Any]) -> Any:
        slot = self.slots[rank]
        resources = {ACCELERATORS[self._device][0]: DEVICE_SHARE} if self._device in ACCELERATORS else {}
        actor = ray.remote(RayRank).options(
            num_cpus=0,
            num_gpus=resources.pop("GPU", 0),  # Ray refuses this one name among the resources
            resources=resources,
            scheduling_strategy=PlacementGroupSchedulingStrategy(slot.reservation.group, slot.bundle),
            runtime_env={"env_vars": variables},
        )
        return actor.remote(os.getcwd(), node["NodeManagerAddress"])

    def _tcp_store(self, host: str) -> str:
        (port,) = self._results([self._actors[0].free_port.remote()])
        return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"

    def _results(self, calls: Sequence[Any]) -> list[Any]:
        """Of calls to ranks that are starting."""
        futures = [call.future() for call in calls]
        if late := wait(futures, self._timeout_s).not_done:
            raise RunError(f"Ray did not start {len(late)} rank(s) within {self._timeout_s:g} s.")
        try:
            return [future.result() for future in futures]
        except RayError as error:
            raise WorkerDiedError(f"A rank died as it started: {_cause_of_death(error)}") from error

    def _end_ranks(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        # A kill is only a request. A call fails once it has been carried out, and the device is free.
        wait([actor.__ray_terminate__.remote().future() for actor in self._actors], timeout=30)

    def _send(self, ranks: Sequence[int], request: bytes) -> None:
        # Ray would store a long argument again for each call.
        argument = ray.put(request) if len(request) > LONGEST_INLINE_REQUEST else request
        # Inside ray.wait, Ray would replace whatever a signal handler raises with an exit of its own.
        for rank in ranks:
            self._replies[rank] = self._actors[rank].answer.remote(argument).future()

    def _receive(self, ranks: Collection[int], timeout_s: float | None) -> dict[int, Any]:
        ready, _ = wait([self._replies[rank] for rank in ranks], timeout_s, FIRST_COMPLETED)
        return {rank: self._read(rank) for rank in ranks if self._replies[rank] in ready}

    def _read(self, rank: int) -> Any:
        try:
            reply = self._replies.pop(rank).result()
        except RayError as error:
            return Failure.of_death(rank, _cause_of_death(error))
        return pickle.loads(reply)


def in_device_order(nodes: Sequence[str], devices: Sequence[int]) -> list[int]:
    """The slot for each rank. Every rank stays on its node, so that tensor-parallel peers stay together."""
    slots: dict[str, list[int]] = defaultdict(list)
    for slot in sorted(range(len(nodes)), key=devices.__getitem__):
        slots[nodes[slot]].append(slot)
    return [slots[node].pop(0) for node in nodes]


def _every_device_visible(device: str) -> dict[str, str]:
    """Ray would hide a rank's neighbours from it, and vLLM's own all-reduce must see them."""
    return {f"RAY_EXPERIMENTAL_NOSET_{ACCELERATORS[device][1]}": "1"} if device in ACCELERATORS else {}


def _cause_of_death(error: RayError) -> str:
    if "connection error code" in str(error):  # Ray's long way to say that it does not know
        return "its process was killed or crashed."
    return str(error)
