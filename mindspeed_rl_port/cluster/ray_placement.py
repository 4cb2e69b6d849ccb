"""Devices reserved on a Ray cluster, which several groups may share."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup

from mindspeed_rl_port.cluster.ray_session import ACCELERATORS, RaySession
from mindspeed_rl_port.errors import UserError

FIRST_NEWS_S, NEWS_INTERVAL_S = 10, 30


@dataclass
class Reservation:
    """A placement group, given back when its last user leaves."""

    group: PlacementGroup
    users: int = 0

    def hold(self, cleanup: ExitStack) -> None:
        self.users += 1
        cleanup.callback(self._release)

    def _release(self) -> None:
        self.users -= 1
        if self.users == 0:
            ray.util.remove_placement_group(self.group)


@dataclass(frozen=True)
class Slot:
    """Room for one rank of each group that shares it: one device, on one node."""

    reservation: Reservation
    bundle: int
    node_id: str


def reserve(
    session: RaySession,
    device: str,
    count: int,
    cleanup: ExitStack,
    on_this_node: bool = False,
    together: int = 1,
) -> list[Slot]:
    """Slots on as few nodes as possible, those of a node side by side. They are held until cleanup.

    Each run of `together` slots is on one node.
    """
    request = _request(session, device, count, together)
    if on_this_node:
        return request.place([1] * count, cleanup, [ray.get_runtime_context().get_node_id()] * count)
    if request.together > 1:
        return request.place([1] * count, cleanup, _choose_nodes(request))
    return sorted(request.place([1] * count, cleanup), key=lambda slot: slot.node_id)


def reserve_whole(session: RaySession, device: str, count: int, cleanup: ExitStack) -> Slot:
    """One slot with `count` devices of one node, for a sampler."""
    (slot,) = _request(session, device, count, count, "rollout_resource").place([count], cleanup)
    return slot


def _request(
    session: RaySession, device: str, count: int, together: int, key: str = "actor_resource"
) -> "_Request":
    needs = {"CPU": session.cpus_per_rank}
    if device in ACCELERATORS:
        needs[ACCELERATORS[device][0]] = 1
    return _Request(needs, count, min(together, count), session.resource_wait_s, key)


@dataclass(frozen=True)
class _Request:
    needs: dict[str, float]  # of one rank
    count: int
    together: int
    patience_s: float
    key: str  # of rl_config, which asks for the ranks

    def place(
        self, ranks_per_bundle: Sequence[int], cleanup: ExitStack, nodes: Sequence[str] = ()
    ) -> list[Slot]:
        """Waits for room, and returns a slot for each bundle. `nodes` may say where each must be."""
        labels = [{"ray.io/node-id": node} for node in nodes] or None
        bundles = [{name: each * ranks for name, each in self.needs.items()} for ranks in ranks_per_bundle]
        reservation = Reservation(ray.util.placement_group(bundles, "PACK", bundle_label_selector=labels))
        reservation.hold(cleanup)
        deadline = time.monotonic() + self.patience_s
        pause = min(FIRST_NEWS_S, self.patience_s / 2)
        while not reservation.group.wait(pause):
            if (left := deadline - time.monotonic()) < 1:
                raise UserError(
                    f"Ray found no room for {self.count} more rank(s) in {self.patience_s:g} s: "
                    f"{self._shortage()}. Add nodes, or lower `num_npus` in `rl_config.{self.key}` or "
                    f"another role's resource{', or the tensor-parallel size' * (self.together > 1)}."
                )
            print(f"Waiting {left:.0f} s more for Ray: {self._shortage()}.", file=sys.stderr, flush=True)
            pause = min(NEWS_INTERVAL_S, left)
        placed = ray.util.placement_group_table(reservation.group)["bundles_to_node_id"]
        return [Slot(reservation, bundle, placed[bundle]) for bundle in range(len(bundles))]

    def _shortage(self) -> str:
        free, total = ray.available_resources(), ray.cluster_resources()
        needed = {name: each * self.count for name, each in self.needs.items()}
        short = [name for name in needed if free.get(name, 0) < needed[name]] or list(needed)
        amounts = "; ".join(
            f"{needed[name]:g} {name} needed, {free.get(name, 0):g} of {total.get(name, 0):g} free"
            for name in short
        )
        nodes = sum(node["Alive"] for node in ray.nodes())
        grouping = f", and tensor parallelism needs {self.together} ranks on one node" * (self.together > 1)
        return f"{amounts} on {nodes} node(s){grouping}"


def _choose_nodes(request: _Request) -> list[str]:
    """Each rank's node, found by reserving whole blocks for a moment.

    The blocks cannot be kept: Ray would put all ranks that take a share of a device on a block's first one.
    """
    whole, rest = divmod(request.count, request.together)
    sizes = [request.together] * whole + [rest] * (rest > 0)
    with ExitStack() as moment:
        nodes = [slot.node_id for slot in request.place(sizes, moment)]
    # The last block may be short, so its node comes last.
    blocks = sorted(zip(nodes, sizes, strict=True), key=lambda block: (block[0] == nodes[-1], block[0]))
    return [node for node, size in blocks for _ in range(size)]
