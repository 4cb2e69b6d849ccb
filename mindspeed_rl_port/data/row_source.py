"""The rows behind a data path, read one at a time."""

import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mindspeed_rl_port.data import builtin, indexed
from mindspeed_rl_port.data.csv_rows import read_csv
from mindspeed_rl_port.data.folders import SUFFIXES, find_files, format_of
from mindspeed_rl_port.data.json_rows import read_json
from mindspeed_rl_port.data.text import Note, open_bytes
from mindspeed_rl_port.errors import UserError

_SIGNATURES = {b"PAR1": "parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_IMPOSTORS = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}


@dataclass(frozen=True)
class Row:
    place: str  # for messages: "train.jsonl, line 3"
    values: dict[str, Any]
    # A generated row has standard columns and a rendered prompt. A tokenised one has arrays of ids.
    origin: Literal["file", "generated", "tokenised"] = "file"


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

    def __iter__(self) -> Iterator[Row]:
        if self.is_generated:
            for number, values in enumerate(builtin.builtin_rows(self.name), 1):
                yield Row(f"{self.name}, row {number}", values, "generated")
        for number, values in enumerate(indexed.read_rows(self.fields), 1):
            yield Row(f"{self.name}, row {number}", values, "tokenised")
        for path in self.files:
            try:
                for position, record in self._records(path):
                    if not isinstance(record, dict):
                        raise UserError(
                            f"{path}, {position}: expected an object of columns, not {record!r:.60}."
                        )
                    if not all(map(_is_blank, record.values())):
                        yield Row(f"{path}, {position}", record)
            except (OSError, EOFError, zlib.error) as error:
                raise UserError(f"Cannot read {path}: {error}") from None

    def _records(self, path: Path) -> Iterator[tuple[str, Any]]:
        with open_bytes(path) as file:
            start = file.read(32)
        for signature, problem in _IMPOSTORS.items():
            if start.startswith(signature):
                raise UserError(f"{path} {problem}.")
        by_content = (kind for signature, kind in _SIGNATURES.items() if start.startswith(signature))
        kind = next(by_content, format_of(path.name))
        if kind is None:
            raise UserError(f"{path} is not in a supported format ({SUFFIXES}). Convert it, or move it away.")
        if kind == "JSON" or (kind == "CSV" and start.startswith((b'{"', b'[{"'))):
            return read_json(path, self._note)
        if kind == "CSV":
            return read_csv(path, self._note, self._known)
        from mindspeed_rl_port.data.arrow_rows import read_arrow

        return read_arrow(path, kind)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
