"""Rows from parquet and Arrow files."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.ipc
from pyarrow.parquet import ParquetFile

from mindspeed_rl_port.data.text import LONGEST_ROW, open_bytes, too_long
from mindspeed_rl_port.errors import UserError

_BATCH_ROWS = 256


def read_arrow(path: Path) -> Iterator[tuple[str, Any]]:
    number = 0
    with open_bytes(path) as file:
        for whole in _batches(file):
            whole.validate(full=True)  # damaged offsets would otherwise be followed
            if len(set(names := whole.schema.names)) < len(names):
                raise UserError(f"{path}: two columns have one name, among {', '.join(names)}. Rename one.")
            for start in range(0, len(whole), _BATCH_ROWS):
                batch = whole.slice(start, _BATCH_ROWS)
                for index in range(len(batch)) if _size(batch) > LONGEST_ROW else ():
                    if _size(batch.slice(index, 1)) > LONGEST_ROW:
                        raise too_long(f"{path}, row {number + index + 1}")
                for record in _widened(batch).to_pylist():
                    number += 1
                    yield f"{path}, row {number}", record


def _batches(file: IO[bytes]) -> Iterable[Any]:
    start = file.read(6)
    file.seek(0)
    if start.startswith(b"PAR1"):  # buffering ahead would hold the whole file in memory
        return ParquetFile(file, pre_buffer=False).iter_batches(_BATCH_ROWS, use_threads=False)
    if start == b"ARROW1":
        reader = pyarrow.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return _streams(file)


def _streams(file: IO[bytes]) -> Iterator[Any]:
    """Files that were joined with `cat` hold several, and pyarrow stops after the first."""
    while file.read(1):
        file.seek(-1, io.SEEK_CUR)
        yield from pyarrow.ipc.open_stream(file)


def _size(batch: Any) -> int:
    # A dictionary's bytes belong to no one row.
    return sum(column.nbytes for column in batch.columns if not pyarrow.types.is_dictionary(column.type))


def _widened(batch: Any) -> Any:
    """float32 goes through text, or a label of 0.1 would read 0.10000000149."""
    for index, field in enumerate(batch.schema):
        if (wide := _wide_type(field.type, pyarrow.float64())) != field.type:
            text = batch.column(index).cast(_wide_type(field.type, pyarrow.string()))
            batch = batch.set_column(index, field.name, text.cast(wide))
    return batch


def _wide_type(kind: Any, replacement: Any) -> Any:
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_wide_type(field.type, replacement)) for field in kind])
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(kind.value_field.with_type(_wide_type(kind.value_type, replacement)))
    return replacement if kind == pyarrow.float32() else kind
