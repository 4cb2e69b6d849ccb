"""Ranks as Ray actors, one to a slot."""

import math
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

from mindspeed_rl_port.child import import_path
from mindspeed_rl_port.cluster.group import LOOPBACK_ENVIRONMENT, Factory, file_store
from mindspeed_rl_port.cluster.ray_placement import Slot, reserve, reserve_whole
from mindspeed_rl_port.cluster.ray_session import ACCELERATORS, RankNeeds, RaySession
from mindspeed_rl_port.cluster.remote import Rank, RemoteGroup
from mindspeed_rl_port.cluster.watch import Watch
from mindspeed_rl_port.errors import WorkerDiedError
from mindspeed_rl_port.signals import leave_to_controller

DEVICE_SHARE = 0.1  # only Ray's bookkeeping: up to ten groups fit on a device, and each may use all of it
LONGEST_INLINE_REQUEST = 64 * 2**10  # bytes


class RayRank(Rank):
    """Its number may still change, since that depends on the device that Ray gives it."""

    def __init__(self, rank: int, working_directory: str, address: str) -> None:
        super().__init__(rank)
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
    """Uses the slots in `shared` first, and reserves what more it needs.

    With `whole_devices` its one rank has so many, and sees no others.
    """

    def __init__(
        self,
        session: RaySession,
        device: str,
        factory: Factory,
        size: int,
        shared: Sequence[Slot] = (),
        needs: RankNeeds | None = None,
        watch: Watch | None = None,
        whole_devices: int = 0,
    ) -> None:
        self._session = session
        self._device, self._whole_devices = device, whole_devices
        self._needs = needs or RankNeeds()
        self._prepare = self._needs.prepare
        self.slots = list(shared[:size])
        self._actors: list[Any] = []
        self._replies: dict[int, Future[bytes]] = {}
        super().__init__(factory, size, watch, waits=not whole_devices)

    def _start_ranks(self, cleanup: ExitStack) -> str:
        for slot in self.slots:  # their group may close first
            slot.reservation.hold(cleanup)
        if self._whole_devices:
            self.slots = [reserve_whole(self._session, self._device, self._whole_devices, cleanup)]
        elif more := self.size - len(self.slots):
            self.slots += reserve(self._session, self._device, more, cleanup, together=self._needs.together)
        known = {node["NodeID"]: node for node in ray.nodes()}
        nodes = [known[slot.node_id] for slot in self.slots]
        all_here = {slot.node_id for slot in self.slots} == {ray.get_runtime_context().get_node_id()}
        # Several nodes that are all on loopback are one machine too.
        all_here |= {node["NodeManagerAddress"] for node in nodes} <= {"127.0.0.1", "::1"}
        store = cleanup.enter_context(file_store()) if all_here else None
        cleanup.callback(self._end_ranks)
        machines = sum(node["Alive"] and "CPU" in node["Resources"] for node in known.values())
        for rank in range(self.size):
            self._actors.append(self._start_rank(rank, nodes, math.ceil(self._needs.processes / machines)))
        if self._whole_devices:
            return ""  # it joins no process group
        if self._device in ACCELERATORS:
            self._sort_by_device()
        if store:
            return store
        host, port = nodes[0]["NodeManagerAddress"], self.call_all("free_port")[0]
        return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"

    def _start_rank(self, rank: int, nodes: list[dict[str, Any]], crowd: int) -> Any:
        """`crowd` is the processes of both trainer and samplers that share a node's cores, on average."""
        slot, node = self.slots[rank], nodes[rank]
        neighbours = [other for other in range(self.size) if nodes[other] is node]
        threads = max(1, int(node["Resources"]["CPU"]) // max(len(neighbours), crowd))
        one_machine = len({other["NodeManagerAddress"] for other in nodes}) == 1
        variables = {
            **self._session.worker_environment,
            **(LOOPBACK_ENVIRONMENT if one_machine else {}),
            "PYTHONPATH": import_path(),
            "PYTHONUNBUFFERED": "1",  # C's output too, which a crash would lose
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
            **self._needs.environment,
            "LOCAL_RANK": str(neighbours.index(rank)),
        }
        resources: dict[str, float] = {}
        if self._device in ACCELERATORS and self._whole_devices:
            resources[ACCELERATORS[self._device][0]] = self._whole_devices
        elif self._device in ACCELERATORS:
            resource, visible = ACCELERATORS[self._device]
            resources[resource] = DEVICE_SHARE
            # Ray would hide a rank's neighbours from it, and vLLM's own all-reduce must see them.
            variables[f"RAY_EXPERIMENTAL_NOSET_{visible}"] = "1"
        actor = ray.remote(RayRank).options(
            num_cpus=0,
            num_gpus=resources.pop("GPU", 0),  # Ray refuses this one name among the resources
            resources=resources,
            scheduling_strategy=PlacementGroupSchedulingStrategy(slot.reservation.group, slot.bundle),
            runtime_env={"env_vars": variables},
        )
        return actor.remote(rank, os.getcwd(), node["NodeManagerAddress"])

    def _sort_by_device(self) -> None:
        """Ray hands out a node's devices in any order. Collectives and network rails count on theirs."""
        devices = self.call_all("take_device", self._device)
        by_node = defaultdict(list)
        for index in sorted(range(self.size), key=devices.__getitem__):
            by_node[self.slots[index].node_id].append(index)
        # Every rank stays on its node, so that tensor-parallel peers stay together.
        order = [by_node[slot.node_id].pop(0) for slot in self.slots]
        self.slots, self._actors = [self.slots[i] for i in order], [self._actors[i] for i in order]
        self.call("become", [(rank,) for rank in range(self.size)])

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
            return pickle.loads(self._replies.pop(rank).result())
        except RayError as error:
            is_unknown = "connection error code" in str(error)  # Ray's long way to say that it does not know
            cause = "its process was killed or crashed." if is_unknown else error
            return WorkerDiedError(f"Rank {rank} died: {cause}")
