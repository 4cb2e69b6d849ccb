"""Rows from parquet and Arrow files."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from mindspeed_rl_port.data.text import LONGEST_ROW, open_bytes, too_long
from mindspeed_rl_port.errors import UserError

_BATCH_ROWS = 256


def read_arrow(path: Path, kind: str) -> Iterator[tuple[str, Any]]:
    """`kind` is "parquet" or "Arrow"."""
    number = 0
    try:
        with open_bytes(path) as file:
            for whole in _batches(file, kind):
                whole.validate(full=True)  # damaged offsets would otherwise be followed
                if len(set(names := whole.schema.names)) < len(names):
                    raise UserError(
                        f"{path}: two columns have one name, among {', '.join(names)}. Rename one."
                    )
                for start in range(0, len(whole), _BATCH_ROWS):
                    batch = whole.slice(start, _BATCH_ROWS)
                    for index in range(len(batch)) if _size(batch) > LONGEST_ROW else ():
                        if _size(batch.slice(index, 1)) > LONGEST_ROW:
                            raise too_long(f"{path}, row {number + index + 1}")
                    for record in _widened(batch).to_pylist():
                        number += 1
                        yield f"row {number}", record
    # A damaged length asks for an impossible amount of memory.
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
        cause = str(error) or "it claims an impossible size"
        raise UserError(f"{path} is not a whole {kind} file ({cause}). Copy or download it again.") from None


def _batches(file: IO[bytes], kind: str) -> Iterator[Any]:
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    if kind == "parquet":
        # Buffering ahead would hold the whole file in memory.
        yield from pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(
            _BATCH_ROWS, use_threads=False
        )
    elif has_footer:
        reader = pyarrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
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
