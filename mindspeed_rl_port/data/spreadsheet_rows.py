"""Rows from CSV, TSV and Excel. A text cell stays text, except one that spells out messages.

pandas needs to be told the header's line and the delimiter, and loses the line numbers for our messages.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, TextIO

from mindspeed_rl_port.data.cells import Cells, folded, is_filled, parsed
from mindspeed_rl_port.data.text import LONGEST_ROW, open_bytes, open_text, too_long
from mindspeed_rl_port.errors import Note, UserError

_HEADER_WITHIN = 50  # lines
_STRUCTURE = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|ground_truth|style)["']\s*:""")
Records = Iterator[tuple[str, list[Any]]]  # each with its place


def read_csv(path: Path, note: Note, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """`known` holds the folded column names by which the header is recognised."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    with open_text(path, note, is_spreadsheet=True) as file:
        top = list(islice(_lines(file, path), _HEADER_WITHIN)) or [""]
        start, delimiter = _find_header(top, known)
        spaced = [f"{delimiter} " in line for line in top[start + 1 :] if delimiter in line]
        padded = not re.search(rf"\{delimiter}(?! )", top[start]) and 2 * sum(spaced) > len(spaced)
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded}
        try:
            if delimiter == "\t":
                all(_records(file, path, start, dialect))
        except _StrayQuoteError:  # many programs write TSV with no quoting, so a cell may open with a quote
            dialect["quoting"] = csv.QUOTE_NONE
        _note_rows_above(path, csv.reader(top[:start], delimiter=delimiter), note)
        yield from _rows(_noting_merged(_records(file, path, start, dialect), delimiter, note), delimiter)


def read_excel(path: Path, note: Note, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The sheet with the best header; of equals, the first."""
    import openpyxl
    from openpyxl.utils.escape import unescape

    def value(cell: Any) -> Any:
        if cell.value is None or cell.data_type == "e":  # such as #N/A
            return ""
        if isinstance(cell.value, float):  # Excel shows 15 digits, and so 0.3 for the sum of 0.1 and 0.2
            return float(f"{cell.value:.15g}")
        return unescape(cell.value) if isinstance(cell.value, str) else cell.value

    with open_bytes(path) as file:
        sheets, headers = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets, []
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
            top = enumerate(sheet.iter_rows(max_row=_HEADER_WITHIN, values_only=True), 1)
            headers += [(_merit(cells, known), sheet, number) for number, cells in top if any(cells)]
        _, sheet, start = max(headers, key=lambda header: header[0], default=(0, sheets[0], 1))
        if others := {other.title for _, other, _ in headers} - {sheet.title}:
            note(f"{path}: reading the sheet {sheet.title}, not {', '.join(sorted(others))}.")
        _note_rows_above(path, islice(sheet.iter_rows(values_only=True), start - 1), note)
        rows = enumerate(sheet.iter_rows(min_row=start), start)
        yield from _rows((f"{path}, row {number}", list(map(value, cells))) for number, cells in rows)


def _note_rows_above(path: Path, above: Iterable[Sequence[Any]], note: Note) -> None:
    """A title has one cell. A line with more may be a row, under a header that was not recognised."""
    if count := sum(sum(map(is_filled, cells)) > 1 for cells in above):
        note(
            f"{path}: left out {count} row(s) above the header, which is the first line with two known "
            "column names. If the table starts higher up, name its columns with map_keys."
        )


def _noting_merged(records: Records, delimiter: str, note: Note) -> Records:
    """Two stray quotes make one cell of all the rows between them, and that is a valid file too."""
    # In prose, a space or the end of the line follows a comma.
    between_cells, is_noted = re.compile(rf"\{delimiter}(?=[^ ])"), False
    for place, cells in records:
        lines = delimiter.join(cells).split("\n")
        if len(lines) > 1 < len(cells) and not is_noted:
            is_noted = all(len(between_cells.findall(line)) == len(cells) - 1 for line in lines if line)
            if is_noted:
                note(
                    f"{place}: quotes make one row of {len(lines)} lines, each of which looks like a row. "
                    "If they are rows, put quotes around the cells that hold a quote, and double it."
                )
        yield place, cells


def _rows(records: Records, delimiter: str = "") -> Iterator[tuple[str, Any]]:
    place, header = next(records, ("", []))
    names = [str(name).strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f"{place}: two columns are called '{repeated[0]}'. Rename one.")
    in_order = sorted(names)
    for place, cells in records:
        stripped = [str(cell).strip() for cell in cells]
        if not any(stripped):
            continue
        # Files joined with `cat` repeat the header, perhaps in another order.
        if sorted(stripped) == in_order:
            names = stripped
            continue
        if delimiter and (any(stripped[len(names) :]) or len(cells) == 1 < sum(map(bool, names))):
            raise UserError(
                f"{place}: {len(cells)} cell(s), but the header has {len(names)}. "
                f"Remove the line, or put quotes around text that holds {delimiter!r} or a line break."
            )
        pairs = zip(names, chain(cells, [""] * len(names)), strict=False)
        row = Cells({name: _value(cell, name, place) for name, cell in pairs if name})
        row.may_have_decimal_comma = delimiter == ";"
        yield place, row


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise too_long(f"{path}, line {number}")
        yield line.lstrip("\ufeff").rstrip("\x1a")


def _merit(cells: Iterable[Any], known: Collection[str]) -> int:
    """A title may hold one known name. Two make a header, and no row below it can do better."""
    return min(2, len({name for cell in cells if (name := folded(str(cell).strip().strip('"'))) in known}))


def _find_header(top: Sequence[str], known: Collection[str]) -> tuple[int, str]:
    """The line and the delimiter. A line that starts after an odd number of quotes is inside a cell."""
    quotes = list(accumulate((line.count('"') for line in top), initial=0))

    def rank(choice: tuple[int, str]) -> tuple[int, ...]:
        index, cells = choice[0], top[choice[0]][:10_000].split(choice[1])
        if merit := _merit(cells, known):
            return 2 - quotes[index] % 2, merit, -index, len(cells)
        return 0, len(cells) > 1, -index

    return max(((index, delimiter) for index in range(len(top)) for delimiter in ",;\t|"), key=rank)


class _StrayQuoteError(UserError):
    pass


def _records(file: TextIO, path: Path, start: int, dialect: dict[str, Any]) -> Records:
    reader = csv.reader(islice(_lines(file, path), start, None), strict=True, **dialect)
    place = f"{path}, line {start + 1}"
    try:
        for cells in reader:
            if sum(map(len, cells)) > LONGEST_ROW:
                raise too_long(place)
            yield place, cells
            place = f"{path}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        if "limit" in str(error):
            raise too_long(place) from None
        raise (_StrayQuoteError if "expected after" in str(error) else UserError)(
            f"{place}: a quoted cell does not end properly ({error}). "
            "Close its quote, and double each quote inside it."
        ) from None


def _value(cell: Any, name: str, place: str) -> Any:
    """Data frames write a list of messages as JSON, or as Python would print it."""
    is_history = folded(name) == "history" and str(cell).startswith("[")
    if not is_history and not _STRUCTURE.match(str(cell)):
        return None if cell == "" else cell
    if (value := parsed(cell)) is not None:
        parts = value if isinstance(value, list) else [value]
        is_ours = all(isinstance(p, dict) and p.keys() & {"role", "from", "ground_truth"} for p in parts)
        return value if is_history or is_ours else cell
    if cell.lstrip().startswith("["):
        raise UserError(f"{place}: the column '{name}' begins like a list, but is not whole JSON.")
    return cell
