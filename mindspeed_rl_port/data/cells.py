"""A row's cells as text, and when a cell counts as empty."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from mindspeed_rl_port.errors import UserError

_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class EmptyError(UserError):
    """The row lacks its prompt, its label or a reply."""


class UnwantedError(UserError):
    """The row is not to be learned from, however many are like it. The text says why, and how to keep it."""


@lru_cache(maxsize=256)
def folded(name: str) -> str:
    """Case and spacing do not tell columns apart."""
    return "_".join(name.replace("\ufeff", "").replace("\u200b", "").replace("-", " ").casefold().split())


class Cells(dict[str, Any]):
    """A row whose numbers are text, as a spreadsheet spelled them."""

    may_have_decimal_comma = False


def is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return bool(value) if isinstance(value, list | dict) else is_set(value)


def truth_of(value: Any) -> bool | None:
    """Of true, false, 1 or 0, also as a spreadsheet writes them. None for anything else."""
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def look_up(row: Mapping[str, Any], column: str) -> Any:
    """None if the row lacks it. `a.b` is also the key `b` within the column `a`."""
    if column in row:
        return row[column]
    names = _spellings(tuple(row)).get(folded(column), [])
    if len(names) > 1:
        raise UserError(f"'{names[0]}' and '{names[1]}' could both be the column '{column}'. Rename one.")
    if names or "." not in column:
        return row[names[0]] if names else None
    outer, _, key = column.rpartition(".")
    parent = look_up(row, outer)
    parent = parsed(parent) if isinstance(parent, str) and parent.lstrip().startswith("{") else parent
    return parent.get(key) if isinstance(parent, dict) else None


@lru_cache(maxsize=16)
def _spellings(names: tuple[str, ...]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(folded(name), []).append(name)
    return spellings


def parsed(text: str) -> Any:
    """A list or an object that was saved as JSON, or as Python prints it. None if it is neither."""
    for parse in (json.loads, ast.literal_eval):  # neither runs anything
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return None


def cell_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal):
        digits = format(Decimal(str(value)), "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    raise UserError(f"the column '{column}' must hold text or a number, not {value!r:.60}.")


def any_text(value: Any, column: str) -> str:
    is_nested = isinstance(value, list | dict)
    return json.dumps(value, ensure_ascii=False, default=str) if is_nested else cell_text(value, column)


def spreadsheet_label(text: str, may_have_decimal_comma: bool) -> str:
    """A number as a spreadsheet or a data frame spells it becomes what JSON's number would give."""
    text = text.strip()
    if re.fullmatch(r"[-\uff0d]?\d+([.\uff0e]\d+)?", text):  # perhaps in full-width digits
        text = unicodedata.normalize("NFKC", text)
    if scientific := re.fullmatch(r"-?\d(?:\.(\d+))?[eE]([-+]\d{2,3})", text):
        if int(scientific[2]) > max(10, len(scientific[1] or "")):  # where Excel starts to round
            raise UserError(
                f"the label '{text}' may have lost digits when it was saved. Write it out in full."
            )
        return cell_text(Decimal(text), "")
    if may_have_decimal_comma and re.fullmatch(r"-?\d+(\.\d{3})*,\d+", text):
        raise UserError(
            f"in a file with semicolons, the comma in the label '{text}' may be a decimal point. "
            "Write the number with a point and no grouping, or save the file with commas between cells."
        )
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)  # one fraction or gap makes a data frame's column float
