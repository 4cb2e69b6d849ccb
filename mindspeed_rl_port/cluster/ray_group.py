"""Ranks as Ray actors, one to a slot."""

import os
import pickle
import socket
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
from mindspeed_rl_port.errors import RunError

DEVICE_SHARE = 0.1  # only Ray's bookkeeping: up to ten groups fit on a device, and each may use all of it


class RayRank(Rank):
    def __init__(self, rank: int, device: str, working_directory: str, address: str) -> None:
        super().__init__(rank)
        os.environ.setdefault("VLLM_HOST_IP", address)
        if os.path.isdir(working_directory):  # another node may lack it, and absolute paths still work
            os.chdir(working_directory)
        if device in ACCELERATORS:
            resource, variable = ACCELERATORS[device]
            (ours,) = ray.get_runtime_context().get_accelerator_ids()[resource]
            # Ray shows a rank only its own device, unless the user has told it not to.
            visible = os.environ.get(variable)
            os.environ["LOCAL_RANK"] = str(visible.split(",").index(ours) if visible else ours)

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
        return store or self._tcp_store(nodes[0]["NodeManagerAddress"])

    def _environment(self, rank: int, nodes: list[dict[str, Any]]) -> dict[str, str]:
        neighbours = [other for other, node in enumerate(nodes) if node is nodes[rank]]
        threads = max(1, int(nodes[rank]["Resources"]["CPU"]) // len(neighbours))
        one_machine = len({node["NodeManagerAddress"] for node in nodes}) == 1
        return {
            **self._session.worker_environment,
            **(LOOPBACK_ENVIRONMENT if one_machine else {}),
            "PYTHONPATH": import_path(),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
            **self._needs.environment,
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
        return actor.remote(rank, self._device, os.getcwd(), node["NodeManagerAddress"])

    def _tcp_store(self, host: str) -> str:
        try:
            port = ray.get(self._actors[0].free_port.remote())
        except RayError as error:
            raise RunError(f"Rank 0 did not start on {host}: {error}") from error
        return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"

    def _end_ranks(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        # A kill is only a request. A call fails once it has been carried out, and the device is free.
        wait([actor.__ray_terminate__.remote().future() for actor in self._actors], timeout=30)

    def _send(self, rank: int, request: bytes) -> None:
        # Inside ray.wait, Ray would replace whatever a signal handler raises with an exit of its own.
        self._replies[rank] = self._actors[rank].answer.remote(request).future()

    def _receive(self, ranks: Collection[int], timeout_s: float | None) -> dict[int, Any]:
        ready, _ = wait([self._replies[rank] for rank in ranks], timeout_s, FIRST_COMPLETED)
        return {rank: self._read(rank) for rank in ranks if self._replies[rank] in ready}

    def _read(self, rank: int) -> Any:
        try:
            reply = self._replies.pop(rank).result()
        except RayError as error:
            return Failure.of_death(rank, _cause_of_death(error))
        return pickle.loads(reply)


def _cause_of_death(error: RayError) -> str:
    if "connection error code" in str(error):  # Ray's long way to say that it does not know
        return "its process was killed or crashed. The usual cause is running out of memory."
    return str(error)
