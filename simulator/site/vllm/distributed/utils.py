"""A rendezvous that leaves torch's default process group alone."""

import socket
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist


class StatelessProcessGroup(NamedTuple):
    store: dist.Store

    @staticmethod
    def create(host: str, port: int, rank: int, world_size: int) -> "StatelessProcessGroup":
        listener = socket.create_server((host, port)).detach() if rank == 0 else None
        timeout = timedelta(seconds=300)
        # Without libuv, rank 0 would wait here for the others. gloo then waits for them anyway.
        store = dist.TCPStore(host, port, None, rank == 0, timeout, False, master_listen_fd=listener)
        return StatelessProcessGroup(store)
