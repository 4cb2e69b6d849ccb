"""vLLM's own communicator, over gloo. Like the real one, it has no time limit that a caller could set."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(kw_only=True)
class NCCLWeightTransferInitInfo:
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    packed: bool = False
    packed_buffer_size_bytes: int = 1 << 30


@contextmanager
def _hosting(host: str, port: int, guests: int) -> Iterator[str]:
    """The guests are handed a file, since torch's TCP store would ask a name server about them."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server((host, port)) as server:
        for _ in range(guests):
            with server.accept()[0] as guest:
                guest.sendall(f"{folder}/store".encode())
        yield f"{folder}/store"


@contextmanager
def _joining(host: str, port: int) -> Iterator[str]:
    for _ in range(3000):
        with suppress(ConnectionRefusedError), socket.create_connection((host, port)) as server:
            yield server.makefile().read()
            return
        time.sleep(0.1)
    raise TimeoutError("the trainer never opened its port")


class Communicator:
    def __init__(self, host: str, port: int, rank: int, size: int) -> None:
        assert os.environ.get("MSRL_SIMULATE"), "the communicator is disabled without an accelerator"
        with _hosting(host, port, size - 1) if rank == 0 else _joining(host, port) as path:
            self._group = dist.ProcessGroupGloo(dist.FileStore(path, -1), rank, size)
            self._group.barrier().wait()  # all are connected before the file goes

    def broadcast(self, tensor: Tensor, src: int, stream: object = None) -> None:
        """Real peers that disagree on a size hang, or read garbage."""
        assert tensor.is_contiguous()
        sizes = torch.tensor([tensor.nbytes])
        self._group.broadcast(sizes, src).wait()
        assert int(sizes) == tensor.nbytes, "the two ends of a broadcast differ in size"
        self._group.broadcast(tensor.view(-1).view(torch.uint8), src).wait()


class PyNcclCommunicator(Communicator):
    def destroy(self) -> None:
        self._group.abort()


def trainer_init(init_info: dict[str, Any]) -> PyNcclCommunicator:
    assert os.environ.get("MSRL_SIMULATE") == "cuda", "the PyNccl communicator is disabled here"
    return PyNcclCommunicator(
        init_info["master_address"], init_info["master_port"], 0, init_info["world_size"]
    )
