"""Place one layer's experts, and replicas of the busiest, so that devices get an equal load.

The method is the hierarchical one of DeepSeek's EPLB, except that no device gets an expert twice.
"""

from collections import Counter
from collections.abc import Sequence


def place_experts(loads: Sequence[int], slots: int, groups: int, nodes: int, devices: int) -> list[list[int]]:
    """The experts of each device. A group of consecutive experts stays on one node, replicas and all."""
    size = len(loads) // groups
    members = [range(group * size, (group + 1) * size) for group in range(groups)]
    group_loads = {group: float(sum(loads[e] for e in members[group])) for group in range(groups)}
    placement = []
    for node in _pack(list(range(groups)), group_loads, nodes):
        replicas = Counter(expert for group in node for expert in members[group])
        for _ in range(slots // nodes - len(replicas)):
            # A replica beyond one for each device would have to share a device with another.
            spreadable = [expert for expert, count in replicas.items() if count < devices // nodes]
            replicas[max(spreadable, key=lambda expert: loads[expert] / replicas[expert])] += 1
        replica_loads = {expert: loads[expert] / count for expert, count in replicas.items()}
        placement += _pack(list(replicas.elements()), replica_loads, devices // nodes)
    return placement


def imbalance(loads: Sequence[int], placement: Sequence[Sequence[int]]) -> float:
    """The busiest device's load over the mean, where replicas share an expert's tokens equally."""
    replicas = Counter(expert for held in placement for expert in held)
    busiest = max(sum(loads[expert] / replicas[expert] for expert in held) for held in placement)
    return busiest * len(placement) / sum(loads) if any(loads) else 1.0


def _pack(items: list[int], load: dict[int, float], count: int) -> list[list[int]]:
    """Into `count` packs of equal length: heaviest first, each to the lightest pack that can take it."""
    packs: list[list[int]] = [[] for _ in range(count)]
    length = len(items) // count

    def weight(pack: list[int]) -> float:
        return sum(load[item] for item in pack)

    for item in sorted(items, key=lambda item: -load[item]):
        with_room = [pack for pack in packs if len(pack) < length]
        if takers := [pack for pack in with_room if item not in pack]:
            min(takers, key=weight).append(item)
            continue
        # Every pack with room has this item already, so a full pack takes it and hands over another.
        short = min(with_room, key=weight)
        full = min((pack for pack in packs if item not in pack), key=weight)
        other = min((other for other in full if other not in short), key=load.__getitem__)
        full[full.index(other)] = item
        short.append(other)
    return [sorted(pack) for pack in packs]
