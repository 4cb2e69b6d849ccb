"""The order of training rows: an endless stream of epochs, each shuffled on its own."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def batch_indices(size: int, start: int, count: int, seed: int, shuffle: bool) -> list[int]:
    """The rows at positions `start` to `start + count` of the stream over `size` rows."""
    places = (divmod(position, size) for position in range(start, start + count))
    return [int(_permutation(size, seed, epoch)[index]) if shuffle else index for epoch, index in places]


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> NDArray[np.intp]:
    # numpy keeps a bit generator's raw output stable across versions, but not its shuffles.
    keys = np.random.PCG64([seed % 2**64, epoch]).random_raw(size)
    return np.argsort(keys, kind="stable")
