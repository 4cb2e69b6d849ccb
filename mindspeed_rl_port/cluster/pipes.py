"""Ranks reached through multiprocessing connections."""

import pickle
from abc import abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from mindspeed_rl_port.cluster.remote import Rank, RemoteGroup
from mindspeed_rl_port.errors import WorkerDiedError


def answer_until_closed(rank: Rank, connection: Connection) -> None:
    with connection, suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(rank.answer(connection.recv_bytes()))


class PipeGroup(RemoteGroup):
    """A subclass fills `_connections`, in rank order, as it starts the ranks."""

    _connections: list[Connection]

    @abstractmethod
    def _cause_of_death(self, rank: int) -> str:
        """What is known about a rank whose connection has closed."""

    def _send(self, ranks: Sequence[int], request: bytes) -> None:
        for rank in ranks:
            with suppress(ConnectionError):  # _receive reports a dead rank
                self._connections[rank].send_bytes(request)

    def _receive(self, ranks: Collection[int], timeout_s: float | None) -> dict[int, Any]:
        ready = wait([self._connections[rank] for rank in ranks], timeout_s)
        return {rank: self._read(rank) for rank in ranks if self._connections[rank] in ready}

    def _read(self, rank: int) -> Any:
        try:
            reply = self._connections[rank].recv_bytes()
        except (EOFError, OSError):
            return WorkerDiedError(f"Rank {rank} died: {self._cause_of_death(rank)}")
        return pickle.loads(reply)
