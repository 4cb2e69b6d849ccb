"""Rows from JSON, one at a time: objects that follow one another, an array of them, or one whole table.

`json.load` holds a whole array in memory. So do pandas and pyarrow, which also give each column one type.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from mindspeed_rl_port.data.cells import folded
from mindspeed_rl_port.data.saved_messages import begins_like_messages
from mindspeed_rl_port.data.text import LONGEST_ROW, open_text, too_long
from mindspeed_rl_port.errors import Note, UserError

_CHUNK = 2**16
_LONGEST_WORD = 16  # An error this near a chunk's end may be only a cut `false` or \u escape.
# What may stand between rows. Files joined with `cat` keep each one's byte-order mark.
_GAP = re.compile("[\\s,\ufeff\x1a]*")
_WRAPPERS = ("data", "rows", "records", "examples", "items")


def read_json(path: Path, note: Note, known: Collection[str] = ()) -> Iterator[tuple[str, Any]]:
    """`known` holds the folded column names by which a table is told from a row."""
    with open_text(path, note) as file:
        values = _values(file, path)
        top = list(islice(values, 2))
        is_one_object = len(top) == 1 and top[0][0].startswith("line")
        if is_one_object and (table := _table_rows(top[0][1], known, lambda text: note(f"{path}: {text}"))):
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


def _table_rows(table: Any, known: Collection[str], note: Note) -> Iterable[Any] | None:
    """The rows of {"version": 1, "data": [...]}, or of a data frame. None if the object is itself a row."""
    if not isinstance(table, dict) or not table:
        return None
    parts, has_columns = list(table.values()), _names_a_column(table, known)
    if all(isinstance(part, dict) for part in parts):
        if all(map(str.isdigit, table)) or (
            not has_columns and all(_names_a_column(p, known) for p in parts)
        ):
            return parts
        index = dict.fromkeys(chain(*parts))
        if index and (all(map(str.isdigit, index)) or (has_columns and not any(map(_is_message, parts)))):
            return ({name: column.get(key) for name, column in table.items()} for key in index)
    if all(isinstance(part, list) and part for part in parts):
        if has_columns and len(set(map(len, parts))) == 1 and not any(_is_message(part[0]) for part in parts):
            return (dict(zip(table, cells, strict=True)) for cells in zip(*parts, strict=True))
        if table.keys() - {"index"} == {"columns", "data"} and all(
            isinstance(r, list) for r in table["data"]
        ):
            names = list(map(str, table["columns"]))
            return (_without_repeats(list(zip(names, cells, strict=True))) for cells in table["data"])
    keys = [key for key in _WRAPPERS if isinstance(table.get(key), list)]
    if len(keys) != 1 or table.keys() & {"prompt", "question", "problem"}:
        return None
    if not all(isinstance(row, dict) and "role" not in row for row in table[keys[0]]):
        return None
    for key, part in table.items():
        if key != keys[0] and isinstance(part, list) and any(isinstance(row, dict) for row in part):
            note(f"reading the rows under '{keys[0]}', not the {len(part)} under '{key}'.")
    return list(table[keys[0]])


def _names_a_column(record: dict[str, Any], known: Collection[str]) -> bool:
    return any(folded(name) in known for name in record)


def _is_message(value: Any) -> bool:
    return begins_like_messages(value) or (
        isinstance(value, dict) and _names_a_column(value, ("role", "from"))
    )


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(items)
    if len(record) < len(items):
        for key, value in items:
            if record[key] is not value and record[key] != value:
                raise ValueError(f"the key '{key}' has two values. Keep one.")
    return record
