"""The sizes that the engine works in, and that the planner therefore counts."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

CHUNK_LOGITS = 1 << 21  # of the LM head, alive at once: 8 MiB in fp32, which stays in a CPU's cache
ACCELERATOR_CHUNK_LOGITS = 1 << 27
FUSED_CHUNK_COLUMNS = 8192  # the fused head has one width, so that one kernel serves every model
MIN_CHUNK_COLUMNS = 256  # below this the matrix product is bound by reading the hidden states
SWAP_ELEMENTS = 1 << 26  # weights updated at once under swap_optimizer: 512 MiB of Adam's moments
BUCKET_BYTES = 512 << 20  # of the weight stream, and of an exported file
SENT_BUCKET_BYTES = 64 << 20  # of the weights on their way to a separate sampler
CACHE_BYTES, MOST_ROWS = 2 << 30, 256  # of the built-in sampler, unless max_num_seqs is set


def in_buckets(sized: Iterable[tuple[T, int]], limit: int) -> Iterator[list[T]]:
    """Neighbouring items whose sizes add up to `limit` at most. A larger one gets a bucket to itself."""
    bucket: list[T] = []
    filled = 0
    for item, size in sized:
        if bucket and filled + size > limit:
            yield bucket
            bucket, filled = [], 0
        bucket.append(item)
        filled += size
    yield bucket
