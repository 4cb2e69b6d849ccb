"""Rows from JSON, one at a time: objects that follow one another, an array of them, or one whole table.

pandas and pyarrow hold an array in memory, and give each column one type, which changes labels.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

from mindspeed_rl_port.data.store import StoredItems
from mindspeed_rl_port.data.text import LONGEST_ROW, Note, open_text, too_long
from mindspeed_rl_port.errors import UserError

_CHUNK = 2**16
# What may stand between rows. Files joined with `cat` keep each one's byte-order mark.
_GAP = re.compile("[\\s,\ufeff\x1a]*")
_WRAPPERS = ("data", "rows", "records", "examples", "items")


def read_json(path: Path, note: Note) -> Iterator[tuple[str, Any]]:
    with open_text(path, note) as file:
        scanner, rows = _Scanner(file, path), count(1)
        for position in count():
            if not (start := scanner.peek()):
                return
            if start == "[":
                yield from ((f"{path}, row {next(rows)}", record) for record in scanner.array())
                continue
            place, record = f"{path}, line {scanner.line}", scanner.value(may_be_table=position == 0)
            if position == 0 and (table := _table_rows(record)) and not scanner.peek():
                yield from ((f"{path}, row {next(rows)}", record) for record in table)
            elif isinstance(record, _LongObject):
                raise too_long(place)
            else:
                yield place, record


def _table_rows(table: Any) -> Iterable[Any] | None:
    """The rows of {"version": 1, "data": [...]}, or of a data frame as pandas' `to_json` writes it."""
    if not isinstance(table, dict) or not table:
        return None
    if all(isinstance(column, dict) for column in table.values()):
        if all(map(str.isdigit, table)):
            return table.values()
        index = dict.fromkeys(chain(*table.values()))
        if index and all(map(str.isdigit, index)):
            return ({name: column.get(key) for name, column in table.items()} for key in index)
    lists = [table[key] for key in _WRAPPERS if isinstance(table.get(key), list | StoredItems)]
    if len(lists) != 1 or table.keys() & {"prompt", "question", "problem"}:
        return None
    return lists[0] if all(isinstance(row, dict) and "role" not in row for row in lists[0]) else None


class _LongObject(dict[str, Any]):
    """Too long for a row. Its arrays are kept on disk."""


class _Scanner:
    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self._text, self._at = "", 0
        self.line, self._column = 1, 1  # of `_at`

    def peek(self) -> str:
        """The first character of what comes next, or "" at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            assert gap
            self._advance(gap.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def array(self) -> Iterator[Any]:
        self._advance(self._at + 1)
        while self.peek() != "]":
            yield self.value()
        self._advance(self._at + 1)

    def value(self, may_be_table: bool = False, longest: float = LONGEST_ROW) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if ran_out and len(self._text) - self._at > longest:
                    break
                if not (ran_out and self._read_more()):
                    raise self._broken(error) from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{self._path}, line {self.line}: cannot read this JSON: {error}") from None
            else:
                if end - self._at > longest:
                    break
                self._advance(end)
                return value
        if not may_be_table or self.peek() != "{":
            raise too_long(f"{self._path}, line {self.line}")
        return _LongObject(self._members())

    def _members(self) -> Iterator[tuple[str, Any]]:
        self._advance(self._at + 1)
        while self.peek() != "}":
            key = str(self.value())
            self.peek()
            self._advance(self._at + 1)  # the colon
            yield key, StoredItems(self.array()) if self.peek() == "[" else self.value(longest=math.inf)
        self._advance(self._at + 1)

    def _broken(self, error: json.JSONDecodeError) -> UserError:
        first = self.line
        self._advance(error.pos)
        row = f" in the row that starts on line {first}" if first != self.line else ""
        return UserError(
            f"{self._path}, line {self.line}, column {self._column}: broken JSON{row} ({error.msg}). "
            "The file must hold one object a line, or one array of objects."
        )

    def _advance(self, end: int) -> None:
        if breaks := self._text.count("\n", self._at, end):
            self.line += breaks
            self._column = end - self._text.rindex("\n", self._at, end)
        else:
            self._column += end - self._at
        self._at = end

    def _read_more(self) -> bool:
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(items)
    if len(record) < len(items):
        for key, value in items:
            if record[key] is not value and record[key] != value:
                raise ValueError(f"the key '{key}' has two values. Keep one.")
    return record
