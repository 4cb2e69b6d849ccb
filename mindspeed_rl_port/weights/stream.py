"""The weight stream: Megatron shards on any layout to whole Hugging Face tensors, a bucket at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.memory.working_sizes import BUCKET_BYTES, in_buckets
from mindspeed_rl_port.models.architecture import layer_number
from mindspeed_rl_port.models.shards import Shard, ShardSlice
from mindspeed_rl_port.weights.deliveries import Wanted, in_rounds

Receivers = Callable[[str], Collection[int] | None]  # the ranks that need a tensor. None stands for all


class _Piece(NamedTuple):
    cut: ShardSlice
    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


_Holders = Mapping[ShardSlice, Mapping[_Piece, list[int]]]


def stream_tensors(
    shards: Sequence[Shard],
    device: torch.device,
    receivers: Receivers | None = None,
    choose_sender: Callable[[list[int]], int] = min,
) -> Iterator[tuple[str, Tensor]]:
    """Every rank must run this to the end. It sees every tensor, unless `receivers` leaves it out.

    Copy what you keep. Ranks say which shards they hold, so this knows nothing of the parallel layout.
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

    # Layer by layer, whichever ranks hold its experts: vLLM keeps a layer's tensors until it has them all.
    cuts = sorted(holders, key=_layer)
    assert all(len(holders[cut]) == cut.count for cut in cuts)
    wanted_by = {cut: ranks for cut in cuts if receivers and (ranks := receivers(cut.names[0])) is not None}
    yield from _to_all([cut for cut in cuts if cut not in wanted_by], holders, mine, device, choose_sender)
    for _, of_layer in groupby(wanted_by, _layer):
        yield from _to_some({cut: wanted_by[cut] for cut in of_layer}, holders, mine, device)


def _layer(cut: ShardSlice) -> int:
    return layer_number(cut.names[0])


def _in_order(pieces: Collection[_Piece]) -> list[_Piece]:
    return sorted(pieces, key=lambda piece: piece.number)


def _to_all(
    all_cuts: Sequence[ShardSlice],
    holders: _Holders,
    mine: Mapping[_Piece, Tensor],
    device: torch.device,
    choose_sender: Callable[[list[int]], int],
) -> Iterator[tuple[str, Tensor]]:
    sized = ((cut, sum(piece.nbytes for piece in holders[cut])) for cut in all_cuts)
    for cuts in in_buckets(sized, BUCKET_BYTES):
        messages: dict[tuple[int, torch.dtype], list[_Piece]] = defaultdict(list)
        received = {}
        for piece, ranks in (item for cut in cuts for item in holders[cut].items()):
            if dist.get_world_size() == 1:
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
            yield from cut.assemble([received[piece] for piece in _in_order(holders[cut])])


def _to_some(
    receivers: Mapping[ShardSlice, Collection[int]],
    holders: _Holders,
    mine: Mapping[_Piece, Tensor],
    device: torch.device,
) -> Iterator[tuple[str, Tensor]]:
    cuts, rank = list(receivers), dist.get_rank()
    pieces = [_in_order(holders[cut]) for cut in cuts]
    wanted = (
        Wanted([piece.nbytes for piece in own], [holders[cut][piece] for piece in own], receivers[cut])
        for cut, own in zip(cuts, pieces, strict=True)
    )
    for deliveries in in_rounds(wanted, BUCKET_BYTES // 2):  # a rank holds what it sends and what it gets
        moves: dict[torch.dtype, list[tuple[int, int, _Piece]]] = defaultdict(list)
        for number, receiver, senders in deliveries:
            for sender, piece in zip(senders, pieces[number], strict=True):
                if sender != receiver:
                    moves[piece.dtype].append((sender, receiver, piece))
        at_hand = dict(mine)
        for dtype, alike in moves.items():
            at_hand |= _exchange(alike, mine, torch.empty(0, dtype=dtype, device=device))
        for number in (number for number, receiver, _ in deliveries if receiver == rank):
            yield from cuts[number].assemble([at_hand[piece] for piece in pieces[number]])


def _exchange(
    moves: Sequence[tuple[int, int, _Piece]], mine: Mapping[_Piece, Tensor], nothing: Tensor
) -> dict[_Piece, Tensor]:
    """Each move has its sender and its receiver. Returns the pieces that reach this rank."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    outgoing, incoming, sizes_out, sizes_in = [nothing], [], [0] * ranks, [0] * ranks
    for sender, receiver, piece in sorted(moves, key=lambda move: move[:2]):
        if sender == rank:
            outgoing.append(mine[piece].flatten())
            sizes_out[receiver] += math.prod(piece.shape)
        elif receiver == rank:
            incoming.append(piece)
            sizes_in[sender] += math.prod(piece.shape)
    flat = nothing.new_empty(sum(sizes_in))
    dist.all_to_all_single(flat, torch.cat(outgoing), sizes_in, sizes_out)
    parts = flat.split([math.prod(piece.shape) for piece in incoming])
    return {piece: part.view(piece.shape) for piece, part in zip(incoming, parts, strict=True)}
