"""Writes a `torch_dist` checkpoint while training goes on.

The ranks agree who writes which block, and copy theirs to the host. A thread of each then writes one file and
a receipt, and the controller makes the receipts into the checkpoint's index. So only the agreement needs a
collective, and a rank's write does not depend on what becomes of its peers. Megatron's and torch's writers
end with a collective, keep pinned copies, and store no checksums.
"""

import io
import json
import os
import socket
import threading
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from mindspeed_rl_port.devices.host_memory import free_host_bytes
from mindspeed_rl_port.errors import RunError, write_failure
from mindspeed_rl_port.storage.checkpoints import TENSOR_FILES
from mindspeed_rl_port.weights.torch_dist import Block

MOST_OF_FREE_MEMORY = 0.75  # that a host's copies may take, since training goes on beside them
_Key = tuple[str, tuple[int, ...]]  # a block's name and offsets


class _Offer(NamedTuple):
    host: str
    free_bytes: int
    sizes: dict[_Key, int]


class BlockWrite:
    """One rank's part. Every rank makes one, and may change its blocks' values as soon as it has.

    Without `background`, or on a host that lacks the memory, the file is written by then, block by block.
    """

    def __init__(self, blocks: Iterable[Block], folder: Path, background: bool) -> None:
        self._folder, self._rank, self._is_cancelled = folder, dist.get_rank(), threading.Event()
        held = {(block.name, block.offsets): block for block in blocks}
        keys, has_room = _own_share({key: block.values.nbytes for key, block in held.items()})
        self.lacked_memory = background and not has_room
        own = [held[key] for key in reversed(keys)]
        # A receipt changes its name to say how the write ended, which takes no space on a full disk.
        self._receipt = folder / f"{self._rank}.writing"
        try:
            folder.mkdir(exist_ok=True)
            self._receipt.touch()
        except OSError as error:
            raise self._failure(error) from error
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._written = None
        if background and has_room:
            own = [block._replace(values=block.values.to("cpu", copy=True)) for block in own]
            self._written = self._thread.submit(self._write, own)
        else:
            self._write(own)

    def wait(self) -> None:
        """Raises what the write met."""
        self._thread.shutdown()
        if self._written:
            self._written.result()

    def cancel(self) -> None:
        self._is_cancelled.set()
        self._thread.shutdown()

    def _write(self, blocks: list[Block]) -> None:
        """Empties `blocks` from its end, so that each copy is freed once it is written."""
        try:
            records = []
            with (self._folder / _file_of(self._rank)).open("wb") as file:
                while blocks:
                    if self._is_cancelled.is_set():
                        raise InterruptedError("the rank is closing")
                    records.append(_write_block(blocks.pop(), file))
                file.flush()
                os.fsync(file.fileno())
            self._receipt.write_text(json.dumps(records))
            self._receipt.rename(self._receipt.with_suffix(".written"))
        except Exception as error:
            blocks.clear()
            with suppress(OSError):  # the controller then hears of it through `wait`
                self._receipt.rename(self._receipt.with_suffix(".failed"))
            if not isinstance(error, OSError):
                raise
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> RunError:
        return RunError(f"Rank {self._rank} cannot write to {self._folder}: {write_failure(error)}")


def is_written(folder: Path, ranks: int) -> bool:
    """Whether every rank's file is on the disk. Unlike a file's status, a listing is fresh on NFS."""
    receipts = [file.name.partition(".") for file in folder.iterdir()]
    if failed := [rank for rank, _, state in receipts if state == "failed"]:
        raise RunError(f"Rank {failed[0]} cannot write to {folder}.")
    return len({rank for rank, _, state in receipts if state == "written"}) == ranks


def write_index(folder: Path, ranks: int) -> None:
    """Replaces the receipts with the files that torch and Megatron would have written."""
    items: list[WriteItem] = []
    places = {}
    for rank in range(ranks):
        receipt = folder / f"{rank}.written"
        for name, whole, offsets, sizes, dtype, start, length, crc32 in json.loads(receipt.read_bytes()):
            chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            data = TensorWriteData(chunk, TensorProperties(getattr(torch, dtype)), torch.Size(whole))
            items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
            places[items[-1].index] = place = _StorageInfo(_file_of(rank), start, length)
            vars(place)["crc32"] = crc32  # reaches the metadata, where other readers ignore it
        receipt.unlink()
    # This checks that the blocks cover each tensor once.
    (plan,), metadata = dcp.DefaultSavePlanner(flatten_state_dict=False).create_global_plan([SavePlan(items)])
    results = [WriteResult(item.index, places[item.index].length, places[item.index]) for item in plan.items]
    dcp.FileSystemWriter(folder).finish(metadata, [results])
    torch.save({}, empty := io.BytesIO())
    (folder / "common.pt").write_bytes(empty.getvalue())
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))


def _file_of(rank: int) -> str:
    return f"__{rank}_0{TENSOR_FILES}"


def _own_share(sizes: dict[_Key, int]) -> tuple[list[_Key], bool]:
    """The blocks that this rank writes, and whether its host has room for its ranks' copies."""
    offer = _Offer(socket.gethostname(), free_host_bytes(), sizes)
    if dist.get_world_size() == 1:  # it is spared a gather, for the reason in stream.py
        return _shares([offer])[0]
    leads = dist.get_rank() == 0
    offers, share = [offer] * dist.get_world_size(), [(list(sizes), False)]
    dist.gather_object(offer, offers if leads else None)
    dist.scatter_object_list(share, _shares(offers) if leads else None)
    return share[0]


def _shares(offers: Sequence[_Offer]) -> list[tuple[list[_Key], bool]]:
    """A block that several ranks hold goes to the one with the least to write so far."""
    holders: dict[_Key, list[int]] = defaultdict(list)
    for rank, offer in enumerate(offers):
        for key in offer.sizes:
            holders[key].append(rank)
    keys: list[list[_Key]] = [[] for _ in offers]
    of_rank, of_host = [0] * len(offers), Counter[str]()
    for key, ranks in sorted(holders.items(), key=lambda item: len(item[1])):
        rank = min(ranks, key=of_rank.__getitem__)
        keys[rank].append(key)
        of_rank[rank] += offers[rank].sizes[key]
        of_host[offers[rank].host] += offers[rank].sizes[key]
    return [
        (own, of_host[offer.host] <= MOST_OF_FREE_MEMORY * offer.free_bytes)
        for own, offer in zip(keys, offers, strict=True)
    ]


def _write_block(block: Block, file: IO[bytes]) -> tuple[Any, ...]:
    """Returns its record for the receipt."""
    start, stream = file.tell(), _ChecksumStream(file)
    # torch.save writes all of a view's storage. This is the same memory, but no view.
    stream.save(torch.from_dlpack(block.values.cpu()))
    sizes, dtype = block.values.shape, str(block.values.dtype).removeprefix("torch.")
    return block.name, block.shape, block.offsets, sizes, dtype, start, file.tell() - start, stream.checksum


class _ChecksumStream:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.checksum = file, 0
        self._failure: OSError | None = None

    def save(self, values: Tensor) -> None:
        torch.save(values, cast(IO[bytes], self))
        if self._failure:
            raise self._failure

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        try:
            self._file.write(data)
        except OSError as error:  # raised here, a full disk would come out of torch as "unexpected pos"
            self._failure = error

    def flush(self) -> None: ...
