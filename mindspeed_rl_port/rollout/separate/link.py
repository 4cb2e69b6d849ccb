"""How one of the trainer's ranks and one sampler find each other, and agree on what is sent."""

import json
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_rl_port.child import guarded_folder

Address = tuple[str, int | str]  # the trainer's host, and a port or a file
ABANDON_WAIT_S = 2.0
_ABANDONED = "abandoned"


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def own_host() -> str:
    """Ray's ranks are told their node's address. All others are on one machine."""
    return os.environ.get("VLLM_HOST_IP", "127.0.0.1")


class Link(ExitStack):
    """One end of a store that the trainer's rank hosts. Names and shapes pass through it, but no weights."""

    def __init__(self, timeout_s: float, address: Address | None = None) -> None:
        """Without an address this is the trainer's end. `timeout_s` bounds each wait for the other end."""
        super().__init__()
        self.timeout_s, self._numbers = timeout_s, count()
        timeout, self.address = timedelta(seconds=timeout_s), address or self._open(own_host())
        host, place = self.address
        self.store: dist.Store = (
            dist.FileStore(place, -1)
            if isinstance(place, str)
            else dist.TCPStore(host, place, timeout=timeout)
        )
        self.store.set_timeout(timeout)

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

    @property
    def is_abandoned(self) -> bool:
        place = self.address[1]
        return (
            Path(place).with_name(_ABANDONED).exists()
            if isinstance(place, str)
            else self.store.check([_ABANDONED])
        )

    def _open(self, host: str) -> Address:
        if host in ("127.0.0.1", "::1"):  # one machine needs no port, and no look-up of a host's name
            return host, f"{self.enter_context(guarded_folder('msrl-link-'))}/store"
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._server = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port


def abandon(address: Address) -> None:
    """Tells the trainer that the sampler is gone, which a collective may take very long to notice."""
    with suppress(OSError, RuntimeError):  # the trainer may be gone too
        if isinstance(place := address[1], str):  # a FileStore would wait minutes for a folder that has gone
            Path(place).with_name(_ABANDONED).touch()
        else:
            Link(ABANDON_WAIT_S, address).store.set(_ABANDONED, "")
