"""Verifiers of competition maths answers. math-verify is imported only by those that use it."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from mindspeed_rl_port.rewards.plain import best_of_answers, expected_answer, last_box
from mindspeed_rl_port.rewards.shape import is_framed

# Words and marks that Minerva's normalisation (Lewkowycz et al. 2022, appendix D) ignores.
_UNITS = (
    "square|ways|integers|dollars|mph|inches|hours|km|units|sue|points|feet|minutes|digits|cents|degrees|"
    "cm|gm|pounds|meters|meals|edges|students|childrentickets|multiples"
)
_IGNORED = re.compile(
    _UNITS + r'|\\[lc]?dots|\\text\{(?:s|\.|)\}(?:\^[23])?|\\mathrm\{th\}|\^\{?\\circ\}?|\\;|,\\!|\{,\}|"'
)


@best_of_answers
def boxed_accuracy(response: str, label: str, row: Mapping[str, Any]) -> float:
    box = last_box(response)
    return float(box is not None and equivalent(box, expected_answer(label)))


def framed_accuracy(response: str, label: str, row: Mapping[str, Any]) -> float:
    return boxed_accuracy(response, label, row) if is_framed(response) else 0.0


@best_of_answers
def graded_accuracy(response: str, label: str, row: Mapping[str, Any]) -> float:
    """1 if right, -0.5 if wrong, -1 without an answer, 0 if the comparison fails or takes a second."""
    from math_verify.errors import TimeoutException

    box = last_box(response)
    if not box:
        return -1.0
    try:
        return 1.0 if equivalent(box, expected_answer(label), seconds=1) else -0.5
    except (Exception, TimeoutException):
        return 0.0


@best_of_answers
def answer_line_accuracy(response: str, label: str, row: Mapping[str, Any]) -> float:
    lines = re.findall(r"(?i)answer\s*:\s*([^\n]+)", response[-300:])
    return 1.0 if lines and _minerva_form(lines[-1]) == _minerva_form(expected_answer(label)) else -1.0


@best_of_answers
def closing_box_accuracy(response: str, label: str, row: Mapping[str, Any]) -> float:
    # A wrong answer earns 0.1 back per tool call, and rollouts here make none.
    return 1.0 if last_box(response[-100:]) == expected_answer(label) else -1.0


def equivalent(answer: str, expected: str, seconds: int | None = None) -> bool:
    """Whether two LaTeX answers are the same. `seconds` uses a signal, so it needs the main thread."""
    if answer == expected:
        return True
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns when the caller keeps the time.
    # Its own timeout reads as a wrong answer, so it is off unless it may raise.
    raises = seconds is not None
    gold, given = (
        parse(f"\\boxed{{{text.strip('$')}}}", parsing_timeout=seconds, raise_on_error=raises)
        for text in (expected, answer)
    )
    return bool(verify(gold, given, timeout_seconds=seconds, raise_on_error=raises))


def _minerva_form(answer: str) -> str:
    text = re.sub(r"\ban? |\\\$|\\ | ", "", answer.rpartition("=")[2].strip())
    text = text.replace(".$", "$").replace("mbox", "text")
    text = _IGNORED.sub("", re.sub(r",?\\text\{and\}", ",", text).replace("\\text{m}", ""))
    if maths := re.search(r"\$(.*?)\$", text):
        text = maths[1]
    text = re.sub(r"\\(?:text|textbf|overline)\{(.*?)\}", r"\1", text)
    text = re.sub(r"\\boxed\{(.*)\}", r"\1", text)
    text = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text)
    text = re.sub(r"sqrt([^{])", r"sqrt{\1}", text).replace("$", "")
    return text.replace(",", "") if text.replace(",", "").isdigit() else text
