"""Whether two LaTeX answers are the same. math-verify decides, except where it is known to be wrong."""

import logging
import re
from decimal import Decimal
from functools import partial
from typing import Any

from mindspeed_rl_port.compat.replacing import replacing
from mindspeed_rl_port.rewards.notation import normalised
from mindspeed_rl_port.rewards.quantities import Quantity, bare_quantity

LONGEST_ANSWER = 1000  # characters beyond the label's. The parser would take minutes over a looping model's
DIGITS = 80  # to which two exact expressions are evaluated
# math-verify takes a closing \text{...} for a unit, whatever it says.
_GUESS_IN_TEXT = re.compile(r"\\(?:text|mbox)\w{0,6}\{[^{}]{0,40}\b(?:or|maybe)\b[^{}\d]{0,40}\d")
_FOR_PARSER = (
    (r"(?<![\w.])(\d+(?:\.\d+)?)e([-+]?\d+)\b", r"\1E\2"),
    (r"(?<=\d)\\,(?=\d{3})|\\?%|\*\*(?!\d)|^\*\*|[€£¥°]|(?<!\\right)\.$", ""),
)


def equivalent(answer: str, expected: str, seconds: int | None = None) -> bool:
    """`seconds` uses a signal, so it needs the main thread."""
    if re.sub(" (?=[a-z])", "", answer) == re.sub(" (?=[a-z])", "", expected):
        return True
    if len(answer) > len(expected) + LONGEST_ANSWER or _GUESS_IN_TEXT.search(answer):
        return False
    given, gold = bare_quantity(answer), bare_quantity(expected)
    if given and gold and not given.has_unit_of(gold):
        return False
    if given and gold and given.has_value_of(gold):
        return True
    if _verified(_for_parser(answer, given), _for_parser(expected, gold), seconds):
        return True
    # In 2e-1, the e may also be Euler's number.
    return bool(re.search(r"\de[-+]\d", f"{answer} {expected}")) and _verified(answer, expected, seconds)


def _for_parser(text: str, quantity: Quantity | None) -> str:
    """A quantity loses its unit here. The parser would read "5 million" as 5, and fails on many others."""
    if quantity is None:
        text = normalised(text).strip("$")
        for pattern, replacement in _FOR_PARSER:
            text = re.sub(pattern, replacement, text)
        return text
    value = quantity.value
    if re.search(r"\.\d", text) and 1e-300 < abs(value) < 1e15:  # a decimal may have been rounded
        return repr(float(value)).upper()
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _verified(answer: str, expected: str, seconds: int | None) -> bool:
    from math_verify import grader, parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns when the caller keeps the time.
    # Its own timeout reads as a wrong answer, so it is off unless it may raise.
    raises = seconds is not None
    gold, given = (
        parse(f"\\boxed{{{text}}}", parsing_timeout=seconds, raise_on_error=raises)
        for text in (expected, answer)
    )
    # It rounds to six decimals, so all tiny values are equal to it, also inside tuples, sets and matrices.
    with replacing(grader, sympy_numeric_eq=partial(_numerically_equal, grader.sympy_numeric_eq)):
        return bool(verify(gold, given, timeout_seconds=seconds, raise_on_error=raises))


def _numerically_equal(roughly_equal: Any, left: Any, right: Any, *precisions: int) -> bool:
    """A decimal may stand for a value if it has six places and four digits or more, and all are right."""
    if not roughly_equal(left, right, *precisions):
        return False
    left, right = left.doit(), right.doit()
    if left == right or left.is_Matrix:  # a matrix's entries have each come through here
        return True
    if not (left.is_number and right.is_number):
        return False  # the symbolic comparison follows
    gap, size = abs((left - right).evalf(DIGITS)), abs(left.evalf(DIGITS))
    if not any(atom.is_Float for atom in left.atoms() | right.atoms()):
        return bool(gap <= size / 10 ** (DIGITS - 10))
    places = [_decimal_places(float(side)) for side in (left, right) if side.is_Float]
    is_rounded = bool(places) and gap < 0.99 / 10 ** max(min(places), 6) and gap <= size / 2000
    return bool(is_rounded or gap <= size / 10**13)


def _decimal_places(value: float) -> int:
    return -int(Decimal(repr(value)).as_tuple().exponent)
