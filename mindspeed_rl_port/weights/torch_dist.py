"""Megatron's distributed checkpoint format, `torch_dist`, with tensors under their Hugging Face names.

Megatron's and torch's readers unpickle without limits, so this reads the blocks itself. block_writing.py
writes them.
"""

import io
import pickle
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from mindspeed_rl_port.storage.checkpoints import STATE, DamagedError, check_files, open_checkpoint

# One process reads this much in seconds. More is left to the ranks, which check what they read.
CHECKED_AT_START_BYTES = 2 << 30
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
        return _slices(self.offsets, self.values.shape)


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
            weights = [name for name in self._tensors if not name.startswith(OPTIMIZER_PREFIX)]
            self.shapes = {name: tuple(self._tensors[name].size) for name in weights}
            if any(Path(place.relative_path).name != place.relative_path for place in self._places.values()):
                raise ValueError("it names a file outside its folder")
        except Exception as error:  # a bad pickle can raise anything
            raise self._damaged(METADATA, error) from error

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        stored = self._tensors[name]
        index += (slice(None),) * (len(stored.size) - len(index))
        spans = [range(size)[part] for size, part in zip(stored.size, index, strict=True)]
        result = torch.empty([len(span) for span in spans], dtype=stored.properties.dtype)
        wanted = dcp.ChunkStorageMetadata(torch.Size(span.start for span in spans), result.shape)
        parts = create_read_items_for_chunk_list(name, stored, [wanted])
        if sum(part.lengths.numel() for part in parts) != result.numel():
            raise self._damaged(METADATA, f"a part of {name} is missing")
        for part in parts:
            block = self._load(self._places[part.storage_index])[_slices(part.storage_offsets, part.lengths)]
            result[_slices(part.dest_offsets, part.lengths)] = block
        return result

    def check(self, prefix: str = "") -> None:
        """Reads every block of the tensors whose names start so."""
        for index, place in self._places.items():
            if index.fqn.startswith(prefix):
                self._checked_bytes(place)

    def _load(self, place: Any) -> Tensor:
        block = io.BytesIO(self._checked_bytes(place))
        try:
            values: Tensor = torch.load(block, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # torch's message advises running the file's code
            raise self._damaged(place.relative_path, "it holds something other than tensors") from error
        except (RuntimeError, EOFError, ValueError) as error:
            raise self._damaged(place.relative_path, error) from error
        return values

    def _checked_bytes(self, place: Any) -> bytes:
        try:
            with (self._folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                block: bytes = file.read(place.length)
        except OSError as error:
            raise self._damaged(place.relative_path, error) from error
        if not (zlib.crc32(block) == place.crc32 if hasattr(place, "crc32") else _is_whole_zip(block)):
            raise self._damaged(place.relative_path, f"the block at byte {place.offset:,} fails its checksum")
        return block

    def _damaged(self, file: str, cause: object) -> DamagedError:
        return DamagedError(f"{self._folder / file} cannot be read ({cause}).", self._folder.parent)


def open_checked(folder: Path) -> ShardedFiles:
    """A role's tensors, after as much of a check as one process can afford."""
    if (folder.parent / STATE).exists():  # a role's folder may have been copied by itself
        check_files(open_checkpoint(folder.parent))
    files = ShardedFiles(folder)
    if sum(file.stat().st_size for file in folder.glob("*.distcp")) <= CHECKED_AT_START_BYTES:
        files.check()
    return files


def _is_whole_zip(block: bytes) -> bool:
    """Format 1 has no checksums of ours. torch.save wrote one for each record, which torch.load ignores."""
    try:
        return zipfile.ZipFile(io.BytesIO(block)).testzip() is None
    except Exception:  # a bad header can raise anything
        return False


def _slices(offsets: Iterable[int], sizes: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
