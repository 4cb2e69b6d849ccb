"""Which of a source's rows are used. Copies and empty rows are found before the slow work of tokenising."""

import hashlib
from array import array
from collections.abc import Callable, Iterator
from itertools import islice

from mindspeed_rl_port.data.cells import EmptyError
from mindspeed_rl_port.data.row_source import Row, RowSource, with_progress
from mindspeed_rl_port.errors import Note, UserError

# A few empty rows are gaps in the data. More than both of these, or than half, point to a wrong column.
MOST_EMPTY_ROWS, MOST_EMPTY_SHARE = 5, 0.1
_LEFT_OUT = -1


class Selection:
    """Numbers the distinct rows that pass `check`, in file order. With no `check`, every row counts."""

    def __init__(self, source: RowSource, check: Callable[[Row], None] | None, keep_duplicates: bool) -> None:
        self._source = source
        self.size = 0  # how many numbers there are
        self.columns: set[str] = set()
        self._numbers = array("i")  # for each row. A copy that is kept has the number of its original
        self._copies = self._empty = 0
        self._first_empty = ""
        seen: dict[bytes, int] = {}
        for row in with_progress(source, "Checked"):
            key = _digest(row) if check else b""
            if key in seen:
                self._copies += not keep_duplicates
                self._numbers.append(seen[key] if keep_duplicates else _LEFT_OUT)
                continue
            self.columns.update(row.values)
            self._numbers.append(self._number(row, check))
            if check:
                seen[key] = self._numbers[-1]
        if not self._numbers:
            raise UserError(f"{source.name} has no rows. Name a file with data in it.")

    def rows(self, start: int = 0, stop: int | None = None) -> Iterator[Row]:
        """Those with these numbers. So a row and its copies are never on two sides of a cut."""
        wanted = range(start, self.size if stop is None else stop)
        end = next((i + 1 for i in reversed(range(len(self._numbers))) if self._numbers[i] in wanted), 0)
        numbered = zip(islice(self._source, end), self._numbers, strict=False)
        return (row for row, number in numbered if number in wanted)

    def report(self, note: Note) -> None:
        name, distinct = self._source.name, self.size + self._empty
        if self._empty > min(distinct / 2, max(MOST_EMPTY_ROWS, MOST_EMPTY_SHARE * distinct)):
            raise UserError(
                f"{self._first_empty}\n{self._empty} of the {distinct} rows of {name} are empty like this "
                "one, which is too many to drop."
            )
        if self._copies:
            note(
                f"{name}: dropped {self._copies} of {len(self._numbers)} rows: each is a copy of an earlier "
                "row. If they are repeated on purpose, set keep_duplicates to true."
            )
        if self._empty:
            note(
                f"{name}: dropped {self._empty} of {distinct} rows with an empty prompt, label or reply. "
                f"The first is {self._first_empty}"
            )

    def _number(self, row: Row, check: Callable[[Row], None] | None) -> int:
        try:
            if check:
                check(row)
        except EmptyError as error:
            self._empty += 1
            self._first_empty = self._first_empty or f"{row.place}: {error}"
            return _LEFT_OUT
        except UserError:
            pass  # shown when the row is built, which it may never be
        self.size += 1
        return self.size - 1


def _digest(row: Row) -> bytes:
    values = row.values
    if row.origin == "tokenised":  # a long array prints only its ends
        values = {name: ids.tobytes() for name, ids in values.items()}
    return hashlib.blake2b(repr(sorted(values.items())).encode(), digest_size=16).digest()
