"""Rows from CSV and TSV. Every cell stays text, except one that spells out messages."""

import ast
import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from mindspeed_rl_port.data.columns import Cells, folded
from mindspeed_rl_port.data.text import LONGEST_ROW, Note, open_text, too_long
from mindspeed_rl_port.errors import UserError

_HEADER_WITHIN = 50  # lines
_DELIMITERS = ",;\t|"
_STRUCTURE = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|ground_truth|style)["']\s*:""")


def read_csv(path: Path, note: Note, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """`known` holds the folded column names by which the header is recognised."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    with open_text(path, note, is_spreadsheet=True) as file:
        top = list(islice(_lines(file, path), _HEADER_WITHIN))
        if not top:
            return
        start, delimiter = _find_header(top, known)
        spaced = [f"{delimiter} " in line for line in top[start + 1 :] if delimiter in line]
        padded = not re.search(rf"\{delimiter}(?! )", top[start]) and 2 * sum(spaced) > len(spaced)
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded}
        if delimiter == "\t" and _quotes_are_text(_records(file, path, start, dialect)):
            dialect["quoting"] = csv.QUOTE_NONE
        records = _records(file, path, start, dialect)
        names = [name.strip() for name in next(records, (0, []))[1]]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise UserError(f"{path}, line {start + 1}: two columns are called '{repeated[0]}'. Rename one.")
        for number, cells in records:
            stripped = [cell.strip() for cell in cells]
            if not any(stripped) or stripped == names:  # files joined with `cat` repeat the header
                continue
            if any(stripped[len(names) :]) or len(cells) == 1 < sum(map(bool, names)):
                raise UserError(
                    f"{path}, line {number}: {len(cells)} cell(s), but the header has {len(names)}. "
                    f"Remove the line, or put quotes around text that holds {delimiter!r} or a line break."
                )
            pairs = zip(names, chain(cells, [""] * len(names)), strict=False)
            row = Cells({name: _value(cell, name, f"{path}, line {number}") for name, cell in pairs if name})
            row.may_have_decimal_comma = delimiter == ";"
            yield f"line {number}", row


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{path}, line {number}")
        yield line.lstrip("\ufeff").rstrip("\x1a")


def _find_header(top: list[str], known: Collection[str]) -> tuple[int, str]:
    """The line and delimiter that give the most known names; of equals, the first."""

    def merit(choice: tuple[int, str]) -> tuple[int, int, int]:
        cells = top[choice[0]][:10_000].split(choice[1])
        hits = len({name for cell in cells if (name := folded(cell.strip().strip('"'))) in known})
        return (hits, -choice[0], len(cells)) if hits else (0, len(cells) > 1, -choice[0])

    return max(((index, delimiter) for index in range(len(top)) for delimiter in _DELIMITERS), key=merit)


class _StrayQuoteError(UserError):
    pass


def _records(
    file: TextIO, path: Path, start: int, dialect: dict[str, Any]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(islice(_lines(file, path), start, None), strict=True, **dialect)
    number = start + 1
    try:
        for cells in reader:
            if sum(map(len, cells)) > LONGEST_ROW:
                raise too_long(f"{path}, line {number}")
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):
            raise too_long(f"{path}, line {number}") from None
        kind = _StrayQuoteError if "expected after" in str(error) else UserError
        raise kind(
            f"{path}, line {number}: a quoted cell does not end properly ({error}). "
            "Close its quote, and double each quote inside it."
        ) from None


def _quotes_are_text(records: Iterator[object]) -> bool:
    """Many programs write TSV with no quoting, so a cell may begin with a quotation."""
    try:
        for _ in records:
            pass
    except _StrayQuoteError:
        return True
    return False


def _value(cell: str, name: str, place: str) -> Any:
    """Data frames write a list of messages as JSON, or as Python would print it."""
    is_history = folded(name) == "history" and cell.startswith("[")
    if not is_history and not _STRUCTURE.match(cell):
        return cell or None
    for parse in (json.loads, ast.literal_eval):  # neither runs anything
        try:
            value = parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        parts = value if isinstance(value, list) else [value]
        is_ours = all(
            isinstance(part, dict) and part.keys() & {"role", "from", "ground_truth"} for part in parts
        )
        return value if is_history or is_ours else cell
    if cell.lstrip().startswith("["):
        raise UserError(
            f"{place}: the column '{name}' begins like a list of messages, but is not whole JSON."
        )
    return cell
