"""Megatron's .bin/.idx files, one pair for each field of a preprocessed data set."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspeed_rl_port.data.text import LONGEST_ROW, too_long
from mindspeed_rl_port.errors import UserError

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
    fields = {name: _open(file) for name, file in files.items()}
    if len(sizes := set(map(len, fields.values()))) > 1:
        counts = ", ".join(f"{files[name]} has {len(field)}" for name, field in fields.items())
        raise UserError(f"The fields differ in their number of rows: {counts}. Preprocess the data again.")
    for row in range(max(sizes, default=0)):
        yield {name: field[row] for name, field in fields.items()}


def _open(file: Path) -> Any:
    from megatron.core.datasets.indexed_dataset import IndexedDataset  # it imports torch

    class Field(IndexedDataset):
        # Without Megatron's check of the documents, which are never read and which a writer may leave open.
        __init__ = IndexedDataset.initialize

        def __del__(self) -> None:
            """Megatron's prints a traceback after a file has failed to open."""

    try:
        # A memory map cannot be empty, as the labels may be. Megatron checks no offset.
        field = Field(str(file.with_suffix("")), multimodal=False, mmap=False, object_storage_config=None)
        sizes = field.sequence_lengths.astype(np.int64) * field.index.dtype_size
        starts, room = field.index.sequence_pointers, file.with_suffix(".bin").stat().st_size - sizes
        if not np.issubdtype(field.index.dtype, np.integer):
            raise ValueError("it does not hold whole numbers")
        if len(bad := np.flatnonzero((sizes < 0) | (starts < 0) | (starts > room))):
            raise ValueError(f"row {bad[0] + 1} lies outside its .bin")
    except Exception as error:  # Megatron asserts, and lets numpy's and struct's errors through
        cause = str(error) or "it is damaged"
        raise UserError(f"Cannot read {file}: {cause}. Copy it again, or preprocess again.") from None
    if len(long := np.flatnonzero(sizes > LONGEST_ROW)):
        raise too_long(f"{file}, row {long[0] + 1}")
    return field


def write_rows(prefix: Path, names: Sequence[str], rows: Iterable[Fields]) -> None:
    """Writes int32, a document to a row. Earlier files are replaced only once every row is written."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".msrl-", dir=prefix.parent) as folder:
        draft = Path(folder, prefix.name)
        builders = {name: IndexedDatasetBuilder(str(_file(draft, name, "bin"))) for name in names}
        for row in rows:
            for name, builder in builders.items():
                builder.add_document(row[name], [len(row[name])])
        for name, builder in builders.items():
            builder.finalize(str(_file(draft, name, "idx")))
        # A kill from here on leaves an index missing, never old and new fields mixed.
        for name in names:
            _file(prefix, name, "idx").unlink(missing_ok=True)
        for suffix, name in product(("bin", "idx"), names):
            _file(draft, name, suffix).replace(_file(prefix, name, suffix))


def _file(prefix: Path, field: str, suffix: str) -> Path:
    return prefix.with_name(f"{prefix.name}_packed_{field}_document.{suffix}")
