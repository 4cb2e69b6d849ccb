"""Devices reserved on a Ray cluster, which several groups may share."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup

from mindspeed_rl_port.cluster.ray_session import RaySession
from mindspeed_rl_port.errors import UserError

# Ray's name for each device, and the variable in which it lists those that a process may use.
ACCELERATORS = {"cuda": ("GPU", "CUDA_VISIBLE_DEVICES"), "npu": ("NPU", "ASCEND_RT_VISIBLE_DEVICES")}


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
    session: RaySession, device: str, count: int, cleanup: ExitStack, on_this_node: bool = False
) -> list[Slot]:
    """Slots on as few nodes as possible, those of a node side by side. They are held until cleanup."""
    needs = {"CPU": session.cpus_per_rank}
    if device in ACCELERATORS:
        needs[ACCELERATORS[device][0]] = 1
    bundle = {**needs, f"node:{ray.util.get_node_ip_address()}": 0.001} if on_this_node else needs
    reservation = Reservation(ray.util.placement_group([bundle] * count, strategy="PACK"))
    reservation.hold(cleanup)
    if not reservation.group.wait(session.resource_wait_s):
        raise UserError(_shortage(needs, count, session.resource_wait_s))
    nodes = ray.util.placement_group_table(reservation.group)["bundles_to_node_id"]
    slots = [Slot(reservation, index, nodes[index]) for index in range(count)]
    return sorted(slots, key=lambda slot: (slot.node_id, slot.bundle))


def share(slots: Sequence[Slot], cleanup: ExitStack) -> list[Slot]:
    """Another group's slots, held until cleanup even if that group closes first."""
    for slot in slots:
        slot.reservation.hold(cleanup)
    return list(slots)


def _shortage(needs: dict[str, float], count: int, waited_s: float) -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    short = [name for name in needs if free.get(name, 0) < needs[name] * count] or list(needs)
    amounts = "; ".join(
        f"{needs[name] * count:g} {name} needed, {free.get(name, 0):g} of {total.get(name, 0):g} free"
        for name in short
    )
    return (
        f"Ray found no room for {count} more rank(s) in {waited_s:g} s: {amounts}. "
        "Lower `num_npus` in `rl_config.actor_resource` or another role's resource, or add nodes."
    )
