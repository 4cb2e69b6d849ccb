"""Verifiers of competition maths answers. math-verify is imported only by those that use it."""

import re
from collections.abc import Mapping
from typing import Any

from mindspeed_rl_port.rewards.equivalence import equivalent
from mindspeed_rl_port.rewards.extraction import expected_answer, last_box
from mindspeed_rl_port.rewards.notation import normalised
from mindspeed_rl_port.rewards.plain import reads_an_answer
from mindspeed_rl_port.rewards.shape import is_framed

# Words and marks that Minerva's normalisation (Lewkowycz et al. 2022, appendix D) ignores.
_UNITS = (
    "square|ways|integers|dollars|mph|inches|hours|km|units|sue|points|feet|minutes|digits|cents|degrees|"
    "cm|gm|pounds|meters|meals|edges|students|childrentickets|multiples"
)
_IGNORED = re.compile(
    _UNITS + r'|\\[lc]?dots|\\text\{(?:s|\.|)\}(?:\^[23])?|\\mathrm\{th\}|\^\{?\\circ\}?|\\;|,\\!|\{,\}|"'
)
_OR = re.compile(r"\bor\b")


@reads_an_answer
def boxed_accuracy(response: str, label: str, row: Mapping[str, Any]) -> float:
    box = last_box(response)
    return float(box is not None and equivalent(box, expected_answer(label)))


def framed_accuracy(response: str, label: str, row: Mapping[str, Any]) -> float:
    return boxed_accuracy(response, label, row) if is_framed(response) else 0.0


@reads_an_answer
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


@reads_an_answer
def answer_line_accuracy(response: str, label: str, row: Mapping[str, Any]) -> float:
    lines = re.findall(r"(?i)answer\s*:\s*([^\n]+)", _without_markup(response[-300:]))
    expected = _in_dollars(_without_markup(expected_answer(label)))
    # Minerva's form keeps only one of the guesses in "$18$ or $19$".
    if not lines or len(_OR.findall(lines[-1])) > len(_OR.findall(expected)):
        return -1.0
    return 1.0 if _minerva_form(_in_dollars(lines[-1])) == _minerva_form(expected) else -1.0


def retool_reward(response: str, label: str, row: Mapping[str, Any], tool_rounds: int = 0) -> float:
    """A wrong answer earns 0.1 back for each round of tool calls, up to a score of 0."""
    score = _closing_box_accuracy(response, label, row)
    return score if score > 0 else min(0.0, score + 0.1 * tool_rounds)


@reads_an_answer
def _closing_box_accuracy(response: str, label: str, row: Mapping[str, Any]) -> float:
    box = last_box(response[-100:])
    return 1.0 if box is not None and box in (expected_answer(label), last_box(label)) else -1.0


def _without_markup(text: str) -> str:
    """Markdown's bold, a line's full stop and the line break that opens displayed maths."""
    text = re.sub(r"(?m)\*\*(?!(?<=\d\*\*)\d)|(?<!\.)\.(?=\**$)", "", normalised(text))
    return re.sub(r"(?<=\\\[)\n", "", re.sub(r"\$\$\n?", "$", text))


def _in_dollars(line: str) -> str:
    """Minerva's form knows no other delimiters. It would keep only the first of several formulas."""
    is_single = len(re.findall(r"(?<!\\)\\[(\[]", line)) == 1
    return re.sub(r"(?<!\\)\\[()\[\]]", "$", line) if is_single else line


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
