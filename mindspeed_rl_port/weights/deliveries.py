"""Who sends which pieces to whom, for tensors that only some ranks want. Every rank works out the same."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Wanted(NamedTuple):
    """Something that is held in pieces, and is put together by each receiver."""

    sizes: Sequence[int]  # by piece
    holders: Sequence[Collection[int]]  # by piece
    receivers: Collection[int]


class Delivery(NamedTuple):
    number: int  # of what is wanted
    receiver: int
    senders: Sequence[int]  # by piece. The receiver itself, for one that it holds


@dataclass
class _Round:
    deliveries: list[Delivery] = field(default_factory=list)
    loads: Counter[tuple[str, int]] = field(default_factory=Counter)  # each rank's bytes, in and out


def in_rounds(wanted: Iterable[Wanted], limit: int) -> list[list[Delivery]]:
    """In a round all ranks send at once, and none sends or receives over `limit`, but for one delivery."""
    rounds: list[_Round] = []
    sent: Counter[int] = Counter()
    for number, (sizes, holders, receivers) in enumerate(wanted):
        for receiver in receivers:
            senders: list[int] = []
            loads: Counter[tuple[str, int]] = Counter()
            for size, ranks in zip(sizes, holders, strict=True):
                senders.append(sender := _sender(ranks, receiver, sent))
                if sender != receiver:
                    loads.update({("out", sender): size, ("in", receiver): size})
                    sent[sender] += size
            if not (chosen := next((each for each in rounds if _fits(loads, each, limit)), None)):
                rounds.append(chosen := _Round())
            chosen.deliveries.append(Delivery(number, receiver, senders))
            chosen.loads.update(loads)
    return [each.deliveries for each in rounds]


def _sender(holders: Collection[int], receiver: int, sent: Counter[int]) -> int:
    """The least busy, and among those the nearest, which is likely to share the receiver's node."""
    return min(holders, key=lambda rank: (rank != receiver, sent[rank], abs(rank - receiver)))


def _fits(loads: Counter[tuple[str, int]], into: _Round, limit: int) -> bool:
    return all(not into.loads[key] or into.loads[key] + size <= limit for key, size in loads.items())
