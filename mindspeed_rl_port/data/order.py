"""The order of training rows: an endless stream of epochs, each shuffled on its own, or a mix of streams."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import cache, lru_cache, partial
from itertools import count as count_from
from itertools import islice

import numpy as np
from numpy.typing import NDArray

_HALF = Fraction(1, 2)


def batch_indices(size: int, start: int, count: int, seed: int, shuffle: bool, stream: int = 0) -> list[int]:
    """The rows at positions `start` to `start + count` of the stream over `size` rows."""
    places = (divmod(position, size) for position in range(start, start + count))
    permutation = _permutations(stream)
    return [int(permutation(size, seed, epoch)[row]) if shuffle else row for epoch, row in places]


def mixed_indices(
    sizes: Sequence[int], weights: Sequence[float], start: int, count: int, seed: int, shuffle: bool
) -> list[int]:
    """The same for data sets that lie one after another. Each has epochs of its own, and a share of turns."""
    turns = _turns(weights, start, count)
    rows = {}
    for stream in {stream for stream, _ in turns}:
        positions = [position for other, position in turns if other == stream]
        rows[stream] = iter(batch_indices(sizes[stream], positions[0], len(positions), seed, shuffle, stream))
    return [sum(sizes[:stream]) + next(rows[stream]) for stream, _ in turns]


def _turns(weights: Sequence[float], start: int, count: int) -> list[tuple[int, int]]:
    """For each position of the mix, a stream and the position within it.

    A stream's turn k is due at the time (k + 1/2) / share, and the turns are taken in order of time. So
    every batch has nearly the exact shares, and any position is found without going through the earlier ones.
    """
    exact = [Fraction(str(weight)) for weight in weights]  # as written, so that 0.3 to 0.7 is 3 to 7
    shares = {stream: weight / sum(exact) for stream, weight in enumerate(exact) if weight}
    # At this time, no more than `start` turns have been due.
    time = max(start - len(shares), 0)
    taken = {stream: math.ceil(time * share - _HALF) for stream, share in shares.items()}

    def due(stream: int) -> Iterator[tuple[Fraction, int, int]]:
        return (((turn + _HALF) / shares[stream], stream, turn) for turn in count_from(taken[stream]))

    early = start - sum(taken.values())
    return [turn[1:] for turn in islice(heapq.merge(*map(due, shares)), early, early + count)]


@cache
def _permutations(stream: int) -> Callable[[int, int, int], NDArray[np.intp]]:
    """Rows are asked for one at a time, so each stream keeps its latest, however many streams take turns."""
    return lru_cache(maxsize=2)(partial(_permutation, stream=stream))


def _permutation(size: int, seed: int, epoch: int, stream: int) -> NDArray[np.intp]:
    # numpy keeps a bit generator's raw output stable across versions, but not its shuffles.
    keys = np.random.PCG64([seed % 2**64, epoch, stream] if stream else [seed % 2**64, epoch]).random_raw(
        size
    )
    return np.argsort(keys, kind="stable")
