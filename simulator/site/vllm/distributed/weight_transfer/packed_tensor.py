"""Many tensors in few broadcasts. Both ends cut the same bytes into chunks, each by its own buffer size."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from simulator.tensors import on_device

Named = tuple[str, Tensor]


def packed_nccl_broadcast_producer(
    iterator: Iterator[Named],
    group: Any,
    src: int,
    post_iter_func: Callable[[Named], Tensor],
    buffer_size_bytes: int = 1 << 30,
) -> None:
    tensors = list(map(post_iter_func, iterator))
    assert all(map(on_device, tensors)), "a host tensor in a broadcast between devices"
    whole = torch.cat([tensor.cpu().flatten().view(torch.uint8) for tensor in tensors])
    group.broadcast(torch.tensor([buffer_size_bytes]), src)
    for chunk in whole.split(buffer_size_bytes):
        group.broadcast(chunk, src)


def packed_nccl_broadcast_consumer(
    iterator: Iterable[tuple[str, list[int], torch.dtype]],
    group: Any,
    post_unpack_func: Callable[[list[Named]], None],
    buffer_size_bytes: int,
) -> None:
    """The tensors that it hands over are views of a buffer, which is then used again."""
    infos, theirs = list(iterator), torch.tensor([0])
    group.broadcast(theirs, 0)
    assert int(theirs) == buffer_size_bytes, "the two ends would cut their chunks differently"
    sizes = [math.prod(shape) * dtype.itemsize for _, shape, dtype in infos]
    whole = torch.empty(sum(sizes), dtype=torch.uint8)
    for chunk in whole.split(buffer_size_bytes):
        group.broadcast(chunk, 0)
    parts = [part.clone() for part in whole.split(sizes)]  # for their alignment
    post_unpack_func(
        [
            (name, part.view(dtype).view(shape))
            for (name, shape, dtype), part in zip(infos, parts, strict=True)
        ]
    )
    for part in parts:
        part.fill_(255)
