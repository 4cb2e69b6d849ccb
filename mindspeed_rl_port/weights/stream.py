"""The weight stream: Megatron shards on any layout to whole Hugging Face tensors, a bucket at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.memory.working_sizes import BUCKET_BYTES, in_buckets
from mindspeed_rl_port.models.architecture import layer_number
from mindspeed_rl_port.models.shards import Shard, ShardSlice


class _Piece(NamedTuple):
    cut: ShardSlice
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def stream_tensors(
    shards: Sequence[Shard], device: torch.device, choose_sender: Callable[[list[int]], int] = min
) -> Iterator[tuple[str, Tensor]]:
    """Every rank must run this to the end, and every rank sees every tensor. Copy what you keep.

    Ranks say which shards they hold, so this knows nothing of tensor, pipeline or expert parallelism.
    """
    mine = {_Piece(s.cut, s.index, tuple(s.tensor.shape), s.tensor.dtype): s.tensor.detach() for s in shards}
    held = [list(mine)] * dist.get_world_size()
    # A large gather starts a second OpenMP team on gloo's thread. With more such threads than cores, OpenMP
    # stops spinning between operations for good, which halves a lone CPU rank's speed of decoding.
    if len(held) > 1:
        dist.all_gather_object(held, list(mine))
    holders: dict[ShardSlice, dict[_Piece, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, pieces in enumerate(held):
        for piece in pieces:
            holders[piece.cut][piece].append(rank)

    sizes_of = {cut: sum(math.prod(p.shape) * p.dtype.itemsize for p in holders[cut]) for cut in holders}
    # Layer by layer, whichever ranks hold its experts: vLLM keeps a layer's tensors until it has them all.
    in_order = sorted(sizes_of.items(), key=lambda item: layer_number(item[0].names[0]))
    for cuts in in_buckets(in_order, BUCKET_BYTES):
        messages: dict[tuple[int, torch.dtype], list[_Piece]] = defaultdict(list)
        received = {}
        for piece, ranks in (item for cut in cuts for item in holders[cut].items()):
            if len(held) == 1:
                received[piece] = mine[piece]
            else:
                messages[choose_sender(ranks), piece.dtype].append(piece)
        for (sender, dtype), pieces in messages.items():
            sizes = [math.prod(piece.shape) for piece in pieces]
            if sender == dist.get_rank():
                flat = torch.cat([mine[piece].flatten() for piece in pieces])
            else:
                flat = torch.empty(sum(sizes), dtype=dtype, device=device)
            dist.broadcast(flat, sender)
            for piece, part in zip(pieces, flat.split(sizes), strict=True):
                received[piece] = part.view(piece.shape)
        for cut in cuts:
            assert len(holders[cut]) == cut.count
            pieces = sorted(holders[cut], key=lambda piece: piece.number)
            yield from cut.assemble([received[piece] for piece in pieces])
