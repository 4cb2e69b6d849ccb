"""Finds and compares plain final answers: a number or a short text."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import wraps
from typing import Any

Verifier = Callable[[str, str, Mapping[str, Any]], float]

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_NUMBER = re.compile(rf"(?:(?<![A-Za-z0-9)])-)?{_DIGITS}(?:/{_DIGITS})?")
# What may follow a number that is the answer: a unit or prose, but no more maths and no second guess.
_AFTER_NUMBER = re.compile(
    r"(?!,?\s+or\s+-?\d)(?:[.,;:!?)\"']*(?:\s*$|\s+[^\W\d]|\s+\(|\.\s|[^\x00-\x7f])|/?[A-Za-z]{2})"
)
_OPENING_NUMBER = re.compile(rf"\s*({_NUMBER.pattern})(?:[.,!]? *(?:\n|$)|[.,!] )")
# In order of trust. "A: " needs its capital and a line of its own; "#### Step 2" is a heading.
_MARKERS = (
    re.compile(r"(?<!#)####(?!#)\s*(?!\s|Step\b)([^\n]+)"),
    re.compile(r"<answer>((?:(?!<answer>).)+?)</answer>", re.DOTALL),
    re.compile(r"(?:^ *A:|(?i:\banswer(?:\**\s*:| is\b:?)))[\s*]*([^\n]+)", re.MULTILINE),
)


def best_of_answers(verifier: Verifier) -> Verifier:
    """A list of right answers arrives as the label {"any_of": [...]}, and the best match counts."""

    @wraps(verifier)
    def best(response: str, label: str, row: Mapping[str, Any]) -> float:
        answers = json.loads(label)["any_of"] if label.startswith('{"any_of": ["') else [label]
        return max(verifier(response, answer, row) for answer in answers)

    return best


@best_of_answers
def final_answer(response: str, label: str, row: Mapping[str, Any]) -> float:
    """1 if the response's final answer is the label's, as a number if that is one, else as text."""
    response = response.rpartition("</think>")[2]
    expected = _undecorated(expected_answer(label))
    marked = marked_answer(response)
    if not _NUMBER.fullmatch(expected):
        given = response.strip().rpartition("\n")[2] if marked is None else marked
        return float(_comparable(given) == _comparable(expected) != "")
    number = _unmarked_number(response) if marked is None else _stated_number(marked)
    return float(number is not None and _same_number(number, expected))


def expected_answer(label: str) -> str:
    """The answer in a label, which may be bare or a whole worked solution."""
    return marked_answer(label) or label.strip()


def marked_answer(text: str) -> str | None:
    """The answer that the text itself points out, in a box or after a marker."""
    box = last_box(text)
    if box is not None:
        return box
    for marker in _MARKERS:
        found = list(marker.finditer(text))
        # Markdown headings look like GSM8K's marker, but are words with more text below them.
        if found and not (found[-1][0].startswith("####") and _is_heading(found[-1], text)):
            return found[-1][1].strip()
    return None


def last_box(text: str) -> str | None:
    """The content of the last \\boxed{...}, or None if there is none or it is never closed."""
    openings = list(re.finditer(r"\\boxed\s*\{", text))
    if not openings:
        return None
    rest, depth = text[openings[-1].end() :], 1
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip()
    return None


def _is_heading(marker: re.Match[str], text: str) -> bool:
    return bool(re.match(r"(\d\. )?[*\s]*[^\W\d]", marker[1]) and text[marker.end() :].strip())


def _undecorated(text: str) -> str:
    """Drop what does not change an answer: currency, emphasis, LaTeX wrappers and spacing."""
    text = re.sub(r"[\u00b2\u00b3]", r"^\g<0>", text)  # Normalising would turn five squared into 52.
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("{,}", ",")
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r" \1 ", text)
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)  # A mixed number's whole part is no numerator.
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"\\?[$%]|[\u20ac\u00a3\u00a5\u00b0`]|\*\*|\\[!,;()\[\]]|\^\{?\\circ\}?", "", text)
    return text.replace("\\ ", " ").strip().rstrip(".")


def _comparable(text: str) -> str:
    text = re.sub(r"[\u2018\u2019]", "'", _undecorated(text))
    return re.sub(r"\s+", "", text).strip("\"\u201c\u201d'*.!\u3002").casefold()


def _stated_number(answer: str) -> str | None:
    """The number that a marked answer gives, as in "18 eggs" or "x = 9 * 2 = 18"."""
    clause = re.split(r"[.,;]\s+(?!or\b)(?=[^\W\d])", _undecorated(answer))[0]
    text = clause.rpartition("=")[2]
    number = _NUMBER.search(text)
    if number is None or re.search(r"[\\^<>\u221a]", text[: number.start()]):
        return None
    return number[0] if _AFTER_NUMBER.match(text, number.end()) else None


def _unmarked_number(response: str) -> str | None:
    """The number that the response opens with, if it stands alone, else its last number."""
    text = _undecorated(response)
    opening = _OPENING_NUMBER.match(text)
    if opening and not text.startswith("1. "):  # That opens a list.
        return opening[1]
    numbers = _NUMBER.findall(text)
    return numbers[-1] if numbers else None


def _same_number(left: str, right: str) -> bool:
    (a, b), (c, d) = _ratio(left), _ratio(right)
    return b != 0 and d != 0 and a * d == c * b


def _ratio(number: str) -> tuple[Fraction, Fraction]:
    top, _, bottom = number.replace(",", "").partition("/")
    # Through Decimal, because int() refuses the thousands of digits that a looping model writes.
    return Fraction(Decimal(top)), Fraction(Decimal(bottom or "1"))
