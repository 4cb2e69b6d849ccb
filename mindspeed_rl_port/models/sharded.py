"""Megatron's distributed checkpoint format, `torch_dist`, with tensors under their Hugging Face names.

Megatron's own writer copies all tensors and starts processes, and its reader unpickles without limits. So
this writes through torch, as Megatron does underneath, and reads the blocks itself.
"""

import io
import json
import math
import pickle
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from mindspeed_rl_port.errors import RunError, UserError

METADATA = ".metadata"
OPTIMIZER_PREFIX = "optimizer."
_METADATA_CLASSES = {
    "torch": "Size float32 bfloat16 float16",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata "
    "ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
}


class Block(NamedTuple):
    """A rectangle of a whole tensor."""

    name: str
    shape: tuple[int, ...]  # of the whole
    offsets: tuple[int, ...]
    values: Tensor

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offsets, self.values.shape, strict=True))


def write_blocks(blocks: Iterable[Block], folder: Path) -> None:
    """Every rank calls this. A block that several ranks hold is written by one."""
    try:
        dcp.save({}, storage_writer=dcp.FileSystemWriter(str(folder)), planner=_BlockPlanner(blocks))
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise RunError(f"Rank {rank} cannot write to {folder}: {cause.__context__ or cause}") from None
    if dist.get_rank() == 0:
        try:
            torch.save({}, empty := io.BytesIO())
            (folder / "common.pt").write_bytes(empty.getvalue())
            (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
        except OSError as error:
            raise RunError(f"Rank 0 cannot write to {folder}: {error}") from error


class _BlockPlanner(dcp.DefaultSavePlanner):
    def __init__(self, blocks: Iterable[Block]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._blocks = {MetadataIndex(block.name, block.offsets): block for block in blocks}

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, block in self._blocks.items():
            chunk = dcp.ChunkStorageMetadata(torch.Size(block.offsets), block.values.shape)
            data = TensorWriteData(
                chunk, dcp.metadata.TensorProperties(block.values.dtype), torch.Size(block.shape)
            )
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        values = self._blocks[write_item.index].values
        # The writer clones a view, and keeps the clone to the end. This is the same memory, but no view.
        return torch.from_dlpack(values) if values.is_cpu else values


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":  # where it was written
            return PurePath
        if name not in _METADATA_CLASSES.get(module, "").split():
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and a checkpoint may run no code")
        return super().find_class(module, name)


class ShardedFiles:
    """Reads any slice of any tensor, in one process, whatever layout wrote it. `shapes` lists the weights."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            with (folder / METADATA).open("rb") as file:
                metadata = _MetadataUnpickler(file).load()
            self._tensors, self._places = metadata.state_dict_metadata, metadata.storage_data
            self.shapes = {
                name: tuple(tensor.size)
                for name, tensor in self._tensors.items()
                if not name.startswith(OPTIMIZER_PREFIX)
            }
            if any(Path(place.relative_path).name != place.relative_path for place in self._places.values()):
                raise ValueError("it names a file outside its folder")
        except Exception as error:  # a bad pickle can raise anything
            raise self._damaged(METADATA, error) from error

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        stored = self._tensors[name]
        index += (slice(None),) * (len(stored.size) - len(index))
        wanted = [range(size)[part] for size, part in zip(stored.size, index, strict=True)]
        result = torch.empty([len(span) for span in wanted], dtype=stored.properties.dtype)
        missing = result.numel()
        for chunk in stored.chunks:
            shared = [
                range(max(span.start, at), min(span.stop, at + size))
                for span, at, size in zip(wanted, chunk.offsets, chunk.sizes, strict=True)
            ]
            if all(shared):
                values = self._load(self._places[MetadataIndex(name, chunk.offsets)])
                result[_from(shared, [span.start for span in wanted])] = values[_from(shared, chunk.offsets)]
                missing -= math.prod(map(len, shared))
        if missing:
            raise self._damaged(METADATA, f"a part of {name} is missing")
        return result

    def _load(self, place: Any) -> Tensor:
        try:
            with (self._folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                values: Tensor = torch.load(io.BytesIO(file.read(place.length)), "cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # torch's message advises running the file's code
            raise self._damaged(place.relative_path, "it holds something other than tensors") from error
        except (OSError, RuntimeError, EOFError, ValueError) as error:
            raise self._damaged(place.relative_path, error) from error
        return values

    def _damaged(self, file: str, cause: object) -> UserError:
        return UserError(
            f"{self._folder / file} cannot be read ({cause}). "
            "Copy it again, or move this checkpoint away to use an earlier one."
        )


def _from(spans: Iterable[range], origin: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(span.start - at, span.stop - at) for span, at in zip(spans, origin, strict=True))
