"""The verifier of plain final answers: a number, a choice's letter or a short text."""

import json
import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from mindspeed_rl_port.rewards.extraction import Marked, after_reasoning, expected_answer, marked_answer
from mindspeed_rl_port.rewards.notation import comparable, lines_of, normalised, undecorated
from mindspeed_rl_port.rewards.quantities import SCALES, bare_quantity
from mindspeed_rl_port.rewards.sentences import concluded_quantity, stated_quantity

Verifier = Callable[[str, str, Mapping[str, Any]], float]

_LETTER = re.compile(r"\(?([A-Ja-j])\)?")
# A letter, and perhaps its option's text: "(B) Paris", "B. Paris", "Option B". "A cat" chooses nothing.
_CHOSEN = re.compile(
    r"(?i:(?:option|choice|选项) ?)?[(\[\"']? ?([A-Ja-j])"
    r"(?: ?[)\]\"']| ?[.:,](?![A-Za-z]\b)|$| (?:\(|- \w{3}|because|is ))"
)
_OTHER_LETTER = re.compile(
    r"(?:\b(?i:or|and|maybe)|[,/或和])(?i: option)? ?\(?([A-J])\b(?! [a-z])|\(([A-J])\)|(?:,| or) ([a-j])$"
)
_EXPLANATION = re.compile(r"(?:[.!] |。|,? (?:because|since) | \()(?!(?i:or|maybe|perhaps)\b)")


def reads_an_answer(verifier: Verifier) -> Verifier:
    """The verifier sees none of the reasoning, and one right answer at a time.

    A list of right answers arrives as the label {"any_of": [...]}, and the best match counts.
    """

    @wraps(verifier)
    def best(response: str, label: str, row: Mapping[str, Any]) -> float:
        answers = json.loads(label)["any_of"] if label.startswith('{"any_of": ["') else [label]
        readings = _readings(after_reasoning(response), row)
        return max(verifier(reading, answer, row) for reading in readings for answer in answers)

    return best


@reads_an_answer
def final_answer(response: str, label: str, row: Mapping[str, Any]) -> float:
    """1 if the response's final answer is the label's, as a number if that is one, else as text."""
    expected, marked = expected_answer(label), marked_answer(response)
    if quantity := bare_quantity(expected):
        given = concluded_quantity(response) if marked is None else stated_quantity(marked)
        return float(given is not None and given.matches(quantity))
    text = (marked or Marked("".join(lines_of(normalised(response))[-1:]))).answer
    if letter := _LETTER.fullmatch(undecorated(expected)):
        return float(_chosen_letter(undecorated(text)) == letter[1].upper())
    readings = (text, _EXPLANATION.split(undecorated(text), maxsplit=1)[0])
    return float(text == expected != "" or comparable(expected) in set(map(comparable, readings)) - {""})


def _readings(reply: str, row: Mapping[str, Any]) -> set[str]:
    """If the row itself speaks of millions, its label may count in them, and "4 million" is then also 4."""
    return {reply, *(reply.replace(word, "") for word in SCALES if word in reply and word in str(row))}


def _chosen_letter(answer: str) -> str | None:
    if not (chosen := _CHOSEN.match(answer.strip("*_! "))):
        return None
    others = {"".join(groups).upper() for groups in _OTHER_LETTER.findall(answer)}
    return chosen[1].upper() if others <= {chosen[1].upper()} else None
