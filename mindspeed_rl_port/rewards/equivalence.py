"""Whether two LaTeX answers are the same. math-verify decides, except where it is known to be wrong."""

import logging
import re
from decimal import Decimal
from typing import Any

from mindspeed_rl_port.rewards.notation import normalised
from mindspeed_rl_port.rewards.quantities import NUMBER, Quantity, bare_quantity, measure

LONGEST_ANSWER = 1000  # characters beyond the label's. The parser would take minutes over a looping model's
DIGITS = 80  # to which two exact expressions are evaluated
ROUNDING = 2e-6  # values that math-verify rounds alike are closer than this
# math-verify takes a closing \text{...} for a unit, whatever it says.
_GUESS_IN_TEXT = re.compile(r"\\(?:text|mbox)\w{0,6}\{[^{}]{0,40}\b(?:or|maybe)\b[^{}\d]{0,40}\d")
_IDLE_SPACE = re.compile(r" (?=[a-z\\])")
_TEXT_OR_COMMAND = re.compile(r"\\(?:text\w*|mathrm|mbox) ?\{[^{}]*\}|\\[A-Za-z]+")
_FOR_PARSER = (
    (r"(?<![\w.])(\d+(?:\.\d+)?)e([-+]?\d+)\b", r"\1E\2"),
    (r"(?<=\d)\\,(?=\d{3})|\\?%|\*\*(?!\d)|^\*\*|[€£¥°]|(?<!\\right)\.$", ""),
)


def equivalent(answer: str, expected: str, seconds: int | None = None) -> bool:
    """`seconds` uses a signal, so it needs the main thread."""
    if _IDLE_SPACE.sub("", answer) == _IDLE_SPACE.sub("", expected):
        return True
    if len(answer) > len(expected) + LONGEST_ANSWER or _GUESS_IN_TEXT.search(answer):
        return False
    given, gold = _quantity(answer), _quantity(expected)
    if given and gold and not given.has_unit_of(gold):
        return False
    if given and gold and given.has_value_of(gold):
        return True
    if _verified(_for_parser(answer, given), _for_parser(expected, gold), seconds):
        return True
    # In 2e-1, the e may also be Euler's number.
    return bool(re.search(r"\de[-+]\d", f"{answer} {expected}")) and _verified(answer, expected, seconds)


def _quantity(latex: str) -> Quantity | None:
    """Outside \\text, letters are variables, as in `2 mgh`, unless they spell a unit."""
    letters = re.findall("[A-Za-z]+", NUMBER.sub(" ", _TEXT_OR_COMMAND.sub(" ", latex)))
    return bare_quantity(latex) if all(map(_is_unit_word, letters)) else None


def _is_unit_word(word: str) -> bool:
    return bool(re.fullmatch("[a-z]{3,}s|per|square|cubic", word) or measure(word))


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
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns when the caller keeps the time.
    # Its own timeout reads as a wrong answer, so it is off unless it may raise.
    raises = seconds is not None
    gold, given = (
        parse(f"\\boxed{{{text}}}", parsing_timeout=seconds, raise_on_error=raises)
        for text in (expected, answer)
    )
    if not verify(gold, given, timeout_seconds=seconds, raise_on_error=raises):
        return False
    # Each list holds the expression, if the text could be parsed, and then the text.
    if gold[0] == given[0]:
        return True  # and a tower of powers is never evaluated
    pairs = zip(reversed(_numbers_in(gold[0])), reversed(_numbers_in(given[0])), strict=False)
    return not any(_is_near_miss(*pair) for pair in pairs)


def _numbers_in(expression: Any) -> list[Any]:
    """The largest parts that have a finite value. They are sorted, except where their order has a meaning."""
    from sympy import Basic, Interval, MatrixBase, Tuple

    if isinstance(expression, MatrixBase):
        expression = Tuple(*expression)
    if not isinstance(expression, Basic):
        return []
    if expression.is_number:
        value = expression.doit().evalf(DIGITS)
        return [expression] if all(part.is_Number and part.is_finite for part in value.as_real_imag()) else []
    numbers = [number for part in expression.args for number in _numbers_in(part)]
    if isinstance(expression, Tuple | Interval):
        return numbers
    return sorted(numbers, key=lambda number: number.doit().evalf(DIGITS).as_real_imag())


def _is_near_miss(left: Any, right: Any) -> bool:
    """math-verify rounds to six decimals, so all tiny values are equal to it.

    Here a decimal may stand for a value if it has six places and four digits or more, and all are right.
    """
    gap, size = abs((left - right).doit().evalf(DIGITS)), abs(left.doit().evalf(DIGITS))
    if gap > ROUNDING:
        return False  # these two do not correspond, as in 2y = 1 and y = 0.5
    if not any(atom.is_Float for atom in left.atoms() | right.atoms()):
        return bool(gap > size / 10 ** (DIGITS - 10) and not left.equals(right))
    places = [_decimal_places(float(side)) for side in (left, right) if side.is_Float]
    is_rounded = bool(places) and gap < 0.99 / 10 ** max(min(places), 6) and gap <= size / 2000
    return not (is_rounded or gap <= size / 10**13)


def _decimal_places(value: float) -> int:
    return -int(Decimal(repr(value)).as_tuple().exponent)
