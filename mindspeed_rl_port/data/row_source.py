"""The rows behind a data path, read one at a time."""

import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any, Literal

from mindspeed_rl_port.data import builtin, indexed
from mindspeed_rl_port.data.folders import find_files
from mindspeed_rl_port.data.json_rows import read_json
from mindspeed_rl_port.data.spreadsheet_rows import read_csv, read_excel
from mindspeed_rl_port.data.text import SUFFIXES, format_of, open_bytes
from mindspeed_rl_port.errors import Note, RunError, UserError

PROGRESS_SECONDS = 5.0
_SIGNATURES = {b"PAR1": "parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}


@dataclass(frozen=True)
class Row:
    place: str  # for messages: "train.jsonl, line 3"
    values: dict[str, Any]
    file: str = ""  # its path, or else the name of its data set
    # A generated row has standard columns and a rendered prompt. A tokenised one has arrays of ids.
    origin: Literal["file", "generated", "tokenised"] = "file"
    from_arrow: bool = False  # where every object has every key, with nulls for those that it lacked


class RowSource:
    """Can be read again and again. `known` holds the folded column names that mark a CSV's header."""

    def __init__(self, name: str, known: Collection[str], note: Note, held_out: bool = False) -> None:
        self.name, self._known, self._note = name, known, note
        self.is_generated = name.startswith(builtin.PREFIX)
        try:
            self.fields = {} if self.is_generated else indexed.find_fields(name)
            self.files = [] if self.is_generated or self.fields else find_files(name, held_out, note)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {name}: {error}") from None

    @property
    def all_files(self) -> list[Path]:
        return self.files + [f for index in self.fields.values() for f in (index, index.with_suffix(".bin"))]

    def __iter__(self) -> Iterator[Row]:
        if self.is_generated:
            for number, values in enumerate(builtin.builtin_rows(self.name), 1):
                yield Row(f"{self.name}, row {number}", values, self.name, "generated")
        for number, values in enumerate(indexed.read_rows(self.fields), 1):
            yield Row(f"{self.name}, row {number}", values, self.name, "tokenised")
        for path in self.files:
            file = str(path)
            for (place, record), from_arrow in self._records(path):
                if not isinstance(record, dict):
                    raise UserError(f"{place}: expected an object of columns, not {record!r:.60}.")
                if not all(map(_is_blank, record.values())):
                    yield Row(place, record, file, from_arrow=from_arrow)

    def _records(self, path: Path) -> Iterator[tuple[tuple[str, Any], bool]]:
        """Each with its place, and whether it comes from an Arrow table."""
        kind = format_of(path.name)
        try:
            with open_bytes(path) as file:
                start = file.read(32)
            if start.startswith(b"version https://git-lfs"):
                raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            if start.startswith(b"PK\x03\x04") and kind != "Excel":
                raise UserError(f"{path} is a zip archive or an Excel workbook. Unpack it, or name it .xlsx.")
            kind = next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), kind)
            if kind is None:
                raise UserError(f"{path} is not in a supported format ({SUFFIXES}). Convert it, or move it.")
            if kind == "JSON" or (kind == "CSV" and start.startswith((b'{"', b'[{"'))):
                records = read_json(path, self._note, self._known)
            elif kind in ("CSV", "Excel"):
                records = (read_csv if kind == "CSV" else read_excel)(path, self._note, self._known)
            else:
                from mindspeed_rl_port.data.arrow_rows import read_arrow  # pyarrow is slow to import

                records = read_arrow(path)
            yield from zip(records, repeat(kind in ("parquet", "Arrow")))
        except (UserError, RunError):
            raise
        except Exception as error:  # each codec and format has errors of its own
            fix = "" if getattr(error, "errno", None) else f" It is not a whole {kind} file: copy it again."
            raise UserError(f"Cannot read {path}: {str(error) or type(error).__name__}.{fix}") from None


def with_progress(rows: Iterable[Row], done: str) -> Iterator[Row]:
    """Prints whole lines, which a log file can hold, as it cannot a bar."""
    last = time.monotonic()
    for count, row in enumerate(rows, 1):
        yield row
        if time.monotonic() - last >= PROGRESS_SECONDS:
            print(f"{done} {count:,} rows, up to {row.place}.", flush=True)
            last = time.monotonic()


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
