"""How one of the trainer's ranks and one sampler find each other, and agree on what is sent."""

import json
import os
import socket
from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import count
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Address = tuple[str, int]


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def own_host() -> str:
    """Ray's ranks are told their node's address. All others are on one machine."""
    return os.environ.get("VLLM_HOST_IP", "127.0.0.1")


class Link:
    """One end of a store that the trainer's rank hosts. Names and shapes pass through it, but no weights."""

    def __init__(self, timeout_s: float, address: Address | None = None) -> None:
        """Without an address this is the trainer's end. `timeout_s` bounds each wait for the other end."""
        self.timeout_s, self._numbers = timeout_s, count()
        timeout = timedelta(seconds=timeout_s)
        if address:
            self.address, self.store = address, dist.TCPStore(*address, timeout=timeout)
            return
        # Left to itself, the store would listen on every interface.
        host = own_host()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = host, listener.getsockname()[1]
        self.store = dist.TCPStore(
            *self.address, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def announce(self, bucket: Iterable[tuple[str, Tensor]]) -> None:
        """An empty bucket ends one version's stream."""
        infos = [(name, tensor.shape, str(tensor.dtype).removeprefix("torch.")) for name, tensor in bucket]
        self.store.set(f"bucket/{next(self._numbers)}", json.dumps(infos))

    def buckets(self) -> Iterator[list[TensorInfo]]:
        """What the trainer announces, up to the end of one version's stream."""
        while True:
            key = f"bucket/{next(self._numbers)}"
            infos = json.loads(self.store.get(key))
            self.store.delete_key(key)
            if not infos:
                return
            yield [TensorInfo(name, tuple(shape), getattr(torch, dtype)) for name, shape, dtype in infos]
