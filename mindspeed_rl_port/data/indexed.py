"""Megatron's .bin/.idx files, one pair for each field of a preprocessed data set.

An .idx holds, little-endian: the header; each row's length (i32); its byte offset in the .bin (i64);
and the rows at which documents start (i64). It is read here because megatron-core's reader imports torch
and checks neither sizes nor offsets.
"""

import os
import re
import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from mindspeed_rl_port.data.text import LONGEST_ROW, too_long
from mindspeed_rl_port.errors import UserError

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, rows, document starts
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT32 = 4

Fields = Mapping[str, NDArray[np.integer]]


def find_fields(prefix: str) -> dict[str, Path]:
    """The .idx of each field. `prefix` may also be one of the files; anything else that exists has none."""
    path = Path(os.path.expanduser(prefix))
    stem = re.sub(r"_packed_\w+_document\.(bin|idx)$", "", path.name)
    if (path.is_file() and stem == path.name) or not path.parent.is_dir():
        return {}
    pattern = re.compile(rf"{re.escape(stem)}_packed_(.+)_document\.(?:bin|idx)")
    found = {match[1] for name in os.listdir(path.parent) if (match := pattern.fullmatch(name))}
    return {field: _file(path.with_name(stem), field, "idx") for field in sorted(found)}


def read_rows(files: Mapping[str, Path]) -> Iterator[dict[str, NDArray[np.integer]]]:
    fields = {name: _Field(file) for name, file in files.items()}
    if len({len(field.lengths) for field in fields.values()}) > 1:
        counts = ", ".join(f"{files[name]} has {len(field.lengths)}" for name, field in fields.items())
        raise UserError(f"The fields differ in their number of rows: {counts}. Preprocess the data again.")
    for row in zip(*fields.values(), strict=True):
        yield dict(zip(fields, row, strict=True))


class _Field:
    def __init__(self, index: Path) -> None:
        self._data = index.with_suffix(".bin")
        try:
            content = index.read_bytes()
            magic, version, code, rows, _ = _HEADER.unpack_from(content)
            if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
                raise ValueError("it is not a version 1 index of whole numbers")
            self._type = np.dtype(_TYPES[code])
            self.lengths = np.frombuffer(content, "<i4", rows, _HEADER.size)
            self._offsets = np.frombuffer(content, "<i8", rows, _HEADER.size + self.lengths.nbytes)
            room = self._data.stat().st_size - self.lengths.astype(np.int64) * self._type.itemsize
            if len(bad := np.flatnonzero((self.lengths < 0) | (self._offsets < 0) | (self._offsets > room))):
                raise ValueError(f"row {bad[0] + 1} lies outside {self._data.name}")
        except (OSError, ValueError, OverflowError, struct.error) as error:
            raise UserError(f"Cannot read {index}: {error}. Copy it again, or preprocess again.") from None
        if len(long := np.flatnonzero(self.lengths > LONGEST_ROW // self._type.itemsize)):
            raise too_long(f"{index}, row {long[0] + 1}")

    def __iter__(self) -> Iterator[NDArray[np.integer]]:
        try:
            with self._data.open("rb") as file:
                for offset, length in zip(self._offsets, self.lengths, strict=True):
                    file.seek(offset)
                    yield np.frombuffer(file.read(int(length) * self._type.itemsize), self._type)
        except OSError as error:
            raise UserError(f"Cannot read {self._data}: {error}") from None


def write_rows(prefix: Path, names: Sequence[str], rows: Iterable[Fields]) -> None:
    """Writes int32, a document to a row. Earlier files are replaced only once every row is written."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    lengths = {name: array("i") for name in names}
    with TemporaryDirectory(prefix=".msrl-", dir=prefix.parent) as folder:
        draft = Path(folder, prefix.name)
        with ExitStack() as stack:
            files = {name: stack.enter_context(_file(draft, name, "bin").open("wb")) for name in names}
            for row in rows:
                for name, file in files.items():
                    file.write(np.asarray(row[name], "<i4").tobytes())
                    lengths[name].append(len(row[name]))
        for name in names:
            _file(draft, name, "idx").write_bytes(_index(np.asarray(lengths[name], "<i8")))
        # A kill from here on leaves an index missing, never old and new fields mixed.
        for name in names:
            _file(prefix, name, "idx").unlink(missing_ok=True)
        for suffix in ("bin", "idx"):
            for name in names:
                _file(draft, name, suffix).replace(_file(prefix, name, suffix))


def _index(lengths: NDArray[np.int64]) -> bytes:
    offsets = (np.cumsum(lengths) - lengths) * 4
    header = _HEADER.pack(_MAGIC, 1, _INT32, len(lengths), len(lengths) + 1)
    parts = (lengths.astype("<i4"), offsets.astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8"))
    return header + b"".join(part.tobytes() for part in parts)


def _file(prefix: Path, field: str, suffix: str) -> Path:
    return prefix.with_name(f"{prefix.name}_packed_{field}_document.{suffix}")
