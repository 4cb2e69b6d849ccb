"""The keys and values of episodes' earlier turns, in a trie that holds every prefix once."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mindspeed_rl_port.packing.sample import Ints, common_length


@dataclass(eq=False)
class _Piece:
    """Tokens that go on from any place in another piece."""

    parent: "_Piece | None"
    start: int  # the first token's position
    ids: Ints
    tensors: list[Tensor]  # keys and values, [layer, KV head, token, dim]
    episodes: set[int] = field(default_factory=set)  # that need it. They all need its parent too

    @property
    def branch(self) -> tuple["_Piece | None", int, int]:
        return self.parent, self.start, int(self.ids[0])


class History:
    def __init__(self, most_tokens: int) -> None:
        self._most_tokens, self._tokens = most_tokens, 0
        # By branch. The longest unused comes first, and every piece before its parent.
        self._pieces: OrderedDict[tuple[_Piece | None, int, int], _Piece] = OrderedDict()
        self._by_episode: dict[int, set[_Piece]] = defaultdict(set)

    def has(self, episode: int | None) -> bool:
        return episode is not None and bool(self._by_episode.get(episode))

    def known(self, ids: Ints) -> int:
        """How many of the first ids it holds."""
        return self._path(ids)[1]

    def read(self, ids: Ints, start: int) -> list[Tensor]:
        """The keys and values of ids[start:], all of which are known."""
        path, known = self._path(ids)
        ends = [*(piece.start for piece in path[1:]), known]
        parts = [
            [x[:, :, max(start - piece.start, 0) : end - piece.start] for x in piece.tensors]
            for piece, end in zip(path, ends, strict=True)
            if end > start
        ]
        return [torch.cat(pieces, dim=2) for pieces in zip(*parts, strict=True)]

    def keep(self, episode: int, ids: Ints, copy_from: Callable[[int], list[Tensor]]) -> None:
        """`copy_from` gives the keys and values from a position on. What was unused longest makes room."""
        if len(ids) > self._most_tokens:
            return
        while True:
            path, known = self._path(ids)
            self._use(path, episode)
            if self._tokens + len(ids) - known <= self._most_tokens:
                break
            self._remove(next(iter(self._pieces.values())))
        if known < len(ids):
            piece = _Piece(path[-1] if path else None, known, ids[known:].copy(), copy_from(known))
            self._pieces[piece.branch] = piece
            self._tokens += len(piece.ids)
            self._use([*path, piece], episode)

    def drop(self, episode: int) -> None:
        for piece in self._by_episode.pop(episode, ()):
            piece.episodes.remove(episode)
            if not piece.episodes:
                self._remove(piece)

    def _path(self, ids: Ints) -> tuple[list[_Piece], int]:
        path: list[_Piece] = []
        known, piece = 0, None
        while known < len(ids) and (piece := self._pieces.get((piece, known, int(ids[known])))):
            path.append(piece)
            known += common_length(piece.ids, ids[known:])
        return path, known

    def _use(self, path: list[_Piece], episode: int) -> None:
        for piece in reversed(path):
            self._pieces.move_to_end(piece.branch)
            piece.episodes.add(episode)
            self._by_episode[episode].add(piece)

    def _remove(self, piece: _Piece) -> None:
        del self._pieces[piece.branch]
        self._tokens -= len(piece.ids)
        for episode in piece.episodes:
            self._by_episode[episode].remove(piece)
