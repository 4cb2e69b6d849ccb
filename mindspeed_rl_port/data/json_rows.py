"""Rows from JSON, one at a time: objects that follow one another, an array of them, or one whole table.

`json.load` holds a whole array in memory. So do pandas and pyarrow, which also give each column one type.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from mindspeed_rl_port.data.text import LONGEST_ROW, open_text, too_long
from mindspeed_rl_port.errors import Note, UserError

_CHUNK = 2**16
_LONGEST_WORD = 16  # An error this near a chunk's end may be only a cut `false` or \u escape.
# What may stand between rows. Files joined with `cat` keep each one's byte-order mark.
_GAP = re.compile("[\\s,\ufeff\x1a]*")
_WRAPPERS = ("data", "rows", "records", "examples", "items")


def read_json(path: Path, note: Note) -> Iterator[tuple[str, Any]]:
    with open_text(path, note) as file:
        values = _values(file, path)
        top = list(islice(values, 2))
        match top:
            case [(place, only, _)] if place.startswith("line") and (table := _table_rows(only)):
                top = [(f"row {number}", row, len(str(row))) for number, row in enumerate(table, 1)]
        for place, value, length in chain(top, values):
            if length > LONGEST_ROW:
                raise too_long(f"{path}, {place}")
            yield f"{path}, {place}", value


def _values(file: TextIO, path: Path) -> Iterator[tuple[str, Any, int]]:
    """Each item of an array as "row N", and each other value as "line N", with its length in the file."""
    decoder, rows = json.JSONDecoder(object_pairs_hook=_without_repeats), count(1)
    text, start, end = "", 0, 0  # what is held of the file, and where the latest value lies in it
    line, margin = 1, 0  # the line of `start`, and how many characters of its first line `text` lacks
    in_array = False
    while gap := _GAP.match(text, end):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        if text.startswith("]" if in_array else "[", start):
            end, in_array = start + 1, not in_array
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            ran_out = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_WORD
            if ran_out and in_array and len(text) - start > LONGEST_ROW:  # any other may be a table
                raise too_long(f"{path}, line {line}") from None
            if ran_out and (more := file.read(max(_CHUNK, len(text) - start))):
                _, line_break, left = text[:start].rpartition("\n")
                margin = len(left) + (0 if line_break else margin)
                text, start, end = text[start:] + more, 0, 0
                continue
            if start == len(text) and not in_array:
                return
            last = line + text.count("\n", start, error.pos)
            column = error.colno + (margin if error.lineno == 1 else 0)
            row = f" in the row that starts on line {line}" if last != line else ""
            raise UserError(
                f"{path}, line {last}, column {column}: broken JSON{row} ({error.msg}). "
                "The file must hold one object a line, or one array of objects."
            ) from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: cannot read this JSON: {error}") from None
        yield f"row {next(rows)}" if in_array else f"line {line}", value, end - start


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
    lists = [table[key] for key in _WRAPPERS if isinstance(table.get(key), list)]
    if len(lists) != 1 or table.keys() & {"prompt", "question", "problem"}:
        return None
    return lists[0] if all(isinstance(row, dict) and "role" not in row for row in lists[0]) else None


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(items)
    if len(record) < len(items):
        for key, value in items:
            if record[key] is not value and record[key] != value:
                raise ValueError(f"the key '{key}' has two values. Keep one.")
    return record
