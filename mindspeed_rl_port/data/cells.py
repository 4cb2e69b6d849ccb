"""A row's cells as text, and when a cell counts as empty."""

import json
import math
import re
import unicodedata
from decimal import Decimal
from functools import lru_cache
from typing import Any

from mindspeed_rl_port.errors import UserError


class EmptyError(UserError):
    """The row lacks its prompt, its label or a reply."""


@lru_cache(maxsize=256)
def folded(name: str) -> str:
    """Case and spacing do not tell columns apart."""
    return "_".join(name.replace("\ufeff", "").replace("\u200b", "").replace("-", " ").casefold().split())


class Cells(dict[str, Any]):
    """A row whose numbers are text, as a spreadsheet spelled them."""

    may_have_decimal_comma = False


def is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))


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
