"""Which of a source's rows are used. Copies and empty rows are found before the slow work of tokenising."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from mindspeed_rl_port.data.cells import EmptyError, UnwantedError
from mindspeed_rl_port.data.row_source import Row, RowSource, with_progress
from mindspeed_rl_port.errors import Note, UserError

# A few empty rows are gaps in the data. More than both of these, or than half, point to a wrong column.
MOST_EMPTY_ROWS, MOST_EMPTY_SHARE = 5, 0.1
_LEFT_OUT = -1


def is_too_many(unusable: int, rows: int) -> bool:
    return unusable > min(rows / 2, max(MOST_EMPTY_ROWS, MOST_EMPTY_SHARE * rows))


class Selection:
    """Numbers the distinct rows in file order. `narrow` then leaves out those that fail a check."""

    def __init__(
        self, source: RowSource, survey: Callable[[Row], None], finds_copies: bool, keeps_copies: bool
    ) -> None:
        """`survey` is given each row but the copies that are dropped."""
        self._source = source
        self.size = 0  # how many numbers there are
        self._numbers = array("i")  # for each row. A copy that is kept has the number of its original
        self._copies = self._empty = 0
        self._first_empty = ""
        self._unwanted: Counter[str] = Counter()  # by reason
        seen: dict[bytes, int] = {}
        for row in with_progress(source, "Checked"):
            number = seen.setdefault(_digest(row), self.size) if finds_copies else self.size
            if number < self.size and not keeps_copies:
                self._copies += 1
                self._numbers.append(_LEFT_OUT)
                continue
            survey(row)
            self._numbers.append(number)
            self.size += number == self.size
        if not self._numbers:
            raise UserError(f"{source.name} has no rows. Name a file with data in it.")

    def narrow(self, check: Callable[[Row], None]) -> None:
        """A pass of its own, since how a row is read depends on the whole of its file."""
        renumbered, size = array("i"), 0
        numbers = (number for number in self._numbers if number != _LEFT_OUT)
        for row, number in zip(with_progress(self.rows(), "Read"), numbers, strict=False):
            if number == len(renumbered):  # and so is no copy
                passes = self._passes(row, check)
                renumbered.append(size if passes else _LEFT_OUT)
                size += passes
        if len(renumbered) < self.size:
            raise UserError(f"{self._source.name} changed while it was read. Start again once it is whole.")
        self._numbers = array("i", (n if n == _LEFT_OUT else renumbered[n] for n in self._numbers))
        self.size = size

    def rows(self, start: int = 0, stop: int | None = None) -> Iterator[Row]:
        """Those with these numbers. So a row and its copies are never on two sides of a cut."""
        wanted = range(start, self.size if stop is None else stop)
        end = next((i + 1 for i in reversed(range(len(self._numbers))) if self._numbers[i] in wanted), 0)
        numbered = zip(islice(self._source, end), self._numbers, strict=False)
        return (row for row, number in numbered if number in wanted)

    def report(self, note: Note) -> None:
        name, wanted = self._source.name, self.size + self._empty
        distinct = wanted + self._unwanted.total()
        if is_too_many(self._empty, wanted):
            many = f"{self._empty} of the {distinct} rows of {name} are empty like this one"
            raise UserError(self._first_empty + f"\n{many}, which is too many to drop." * (self._empty > 1))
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
        for why, count in self._unwanted.items():
            text = f"{name}: dropped {count} of {distinct} rows: {why}"
            if not self.size:
                raise UserError(text)
            note(text)

    def _passes(self, row: Row, check: Callable[[Row], None]) -> bool:
        try:
            check(row)
        except UnwantedError as error:
            self._unwanted[str(error)] += 1
            return False
        except EmptyError as error:
            self._empty += 1
            self._first_empty = self._first_empty or f"{row.place}: {error}"
            return False
        except UserError:
            pass  # shown when the row is built, which it may never be
        return True


def _digest(row: Row) -> bytes:
    values = row.values
    if row.origin == "tokenised":  # a long array prints only its ends
        values = {name: ids.tobytes() for name, ids in values.items()}
    return hashlib.blake2b(repr(sorted(values.items())).encode(), digest_size=16).digest()
