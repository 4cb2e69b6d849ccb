"""Reads the rows behind a data path. A new file format is one function and one entry in `_READERS`."""

import codecs
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from mindspeed_rl_port.data import builtin
from mindspeed_rl_port.errors import UserError


@dataclass(frozen=True)
class Row:
    place: str  # for messages: "train.jsonl, line 3"
    values: dict[str, Any]
    generated: bool = False  # ours: its columns are standard and its prompt is already rendered


def read_rows(source: str) -> Iterator[Row]:
    """The rows of a built-in task, a file, or the data files of a folder in order of name."""
    if source.startswith(builtin.PREFIX):
        for number, values in enumerate(builtin.builtin_rows(source), 1):
            yield Row(f"{source}, row {number}", values, generated=True)
        return
    try:
        for path in _files(Path(source).expanduser()):
            for position, record in _READERS[path.suffix.lower()](path):
                if not isinstance(record, dict):
                    raise UserError(f"{path}, {position}: expected an object of columns, not {record!r:.60}.")
                if any(value is not None for value in record.values()):
                    yield Row(f"{path}, {position}", record)
    except OSError as error:
        raise UserError(f"Cannot read {source}: {error}") from None


def _files(path: Path) -> list[Path]:
    formats = ", ".join(_READERS)
    if not path.exists():
        raise UserError(f"There is no {path.absolute()}. Name a local file ({formats}) or a folder of them.")
    if not path.is_dir():
        files = [path]
    else:
        # Anything else is refused below, not skipped: it may be part of the data.
        visible = (child for child in path.iterdir() if not child.name.startswith((".", "_")))
        files = sorted(child for child in visible if not child.name.upper().startswith(("README", "LICENSE")))
    if not files:
        raise UserError(f"The folder {path} holds no data file ({formats}).")
    for file in files:
        if file.is_dir():
            raise UserError(
                f"{file} is a folder inside the data folder. Name the folder that holds the files."
            )
        if file.suffix.lower() not in _READERS:
            raise UserError(f"{file} is not in a supported format ({formats}). Convert it, or move it away.")
    return files


def _open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if is_utf16 else "utf-8-sig")


def _read_json(path: Path) -> Iterator[tuple[str, Any]]:
    """One object a line, or one array: both are found under both suffixes."""
    try:
        with _open_text(path) as file:
            is_first = True
            for number, line in enumerate(file, 1):
                line = line.lstrip("\ufeff")  # Files joined with `cat` keep each one's byte-order mark.
                if not line.strip():
                    continue
                if is_first and line.lstrip().startswith("["):
                    records = _parse_json(line + file.read(), path, number)
                    yield from ((f"row {row}", record) for row, record in enumerate(records, 1))
                    return
                is_first = False
                yield f"line {number}", _parse_json(line.rstrip(), path, number)
    except UnicodeError:
        lines = enumerate(path.read_bytes().splitlines(), 1)
        number = next((n for n, line in lines if line.decode(errors="ignore").encode() != line), 1)
        raise UserError(f"{path}, line {number}: the text is not UTF-8. Save the file as UTF-8.") from None


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: broken JSON ({error.msg}). "
            "The file must hold one object a line, or one array of objects."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {first_line}: cannot read this JSON: {error}") from None


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in items:
        if key in record and record[key] != value:
            raise ValueError(f"the key '{key}' has two values. Keep one.")
        record[key] = value
    return record


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=1024):
                for index, field in enumerate(batch.schema):
                    if (
                        field.type == pyarrow.float32()
                    ):  # Through text, or a label of 0.1 reads 0.10000000149.
                        widened = batch.column(index).cast("string").cast("float64")
                        batch = batch.set_column(index, field.name, widened)
                for record in batch.to_pylist():
                    number += 1
                    yield f"row {number}", record
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{path} is not a whole parquet file ({error}). Copy or download it again.") from None


_READERS: dict[str, Callable[[Path], Iterator[tuple[str, Any]]]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".parquet": _read_parquet,
}
