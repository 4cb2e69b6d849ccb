"""Finds where a response points its answer out: in a box, between tags or after a marker."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from mindspeed_rl_port.rewards.notation import comparable, lines_of, normalised, undecorated
from mindspeed_rl_port.rewards.quantities import bare_quantity

_OPENS_REASONING = re.compile(r"<(?:seed:)?think(?:ing)?>(?!`? tags?\b)|\[THINK\]|◁think▷")
_CLOSES_REASONING = re.compile(r"</(?:seed:)?think(?:ing)?>|\[/THINK\]|◁/think▷")

_BOX = re.compile(r"(?:\\boxed|\\fbox|\\framebox)(?:\s*+\{| (-?\d++(?:[.,/]\d++)*+))")
_BRACE = re.compile(r"\\.|[{}]")
# Two boxes with only this between them make one answer, as in "\boxed{2} or x = \boxed{3}".
_BETWEEN_BOXES = re.compile(r"(?i)(?:[\s,;/()*]|or|and|maybe|possibly|perhaps|或者?|和|[a-z] ?=)*+")

_HASHES = re.compile(r"(?<!#)####(?!#)\s*+(?!Step\b)([^\n]+)")
_HEADING = re.compile(r"\**+(?:\d{1,2}(?:[.):]|\.\d) )?[* ]*+[^\W\d]")
_TAGS = re.compile(
    r"(?is)<((?:final[ _-]?)?answer)>((?:(?!<\1>).)+?)</\1>"
    r"|\[(answer)\]((?:(?!\[answer\]).)+?)\[/answer\]"
    r"|<\|(begin)_of_box\|>((?:(?!<\|begin).)+?)<\|end_of_box\|>"
)
_FIELD = (
    r"""(?i)["'](?:final[ _]?)?NAME["'] ?:\s?("(?:[^"\\]|\\.)*+"|'[^']*+'|\[[^\[\]]*+\]|(?:[^,}\n]|,\d)+)"""
)
_ANSWER_FIELD, _RESULT_FIELD = (re.compile(_FIELD.replace("NAME", name)) for name in ("answer", "result"))
_ANSWER = r"(?:(?:final[ _]?)?(?:answer|ans)|final result|antwort|(?:réponse|respuesta)(?: finale?)?|ответ)"
_CHOICE = r"(?:correct|best|right) (?:option|choice)(?=.{0,24}\b(?-i:[A-J])\b)"
_CLOSING = r"[*_}$\"\] ]{0,6}+"  # of the emphasis around a marker
_PRAISE = r" (?:indeed |also )?(?:correct|consistent|reasonable|verified|confirmed|valid|helpful|based|in)\b"
_MARKER = re.compile(
    "|".join(
        (
            r"^\*{0,2}(?-i:A)\*{0,2}:",  # it needs its capital and a line of its own
            rf"(?<![a-z])(?:{_ANSWER}|{_CHOICE}){_CLOSING}(?:\([^()\n]{{1,30}}\){_CLOSING})?(?::|—|- )",
            rf"\b(?:answer(?: to \w+ (?:question|problem))?|final result|{_CHOICE})"
            rf"{_CLOSING}is\b(?!{_PRAISE}) ?:?",
            rf"^[^\w\n]{{0,12}}+{_ANSWER}(?:{_CLOSING}$|\*\*)|^ans\.",  # a heading
            rf"(?:答案|答え|정답){_CLOSING}(?:应?该?[是为為は]:?|:|$)|答:|故选:?",
        )
    ),
    re.IGNORECASE | re.MULTILINE,
)
# After these words, a marker talks about an answer or adds a second guess.
_NO_STATEMENT = re.compile(
    r"(?i)\b(?:if|whether|or|check|checking|verify|verifying) (?:(?:the|my|our|this) )?$"
)


class Marked(NamedTuple):
    answer: str
    below: str = ""  # the lines after a marker's own
    may_be_working: bool = False  # as after an "Answer:" that opens the response


def after_reasoning(response: str) -> str:
    """What follows the last think block. That is nothing if a block is still open."""
    reply = _CLOSES_REASONING.split(response)[-1]
    return "" if _OPENS_REASONING.search(reply) else reply


def expected_answer(label: str) -> str:
    """The answer in a label, which may be bare or a whole worked solution."""
    marked = marked_answer(after_reasoning(label)) or marked_answer(label)
    return (marked and marked.answer) or label.strip()


def marked_answer(text: str) -> Marked | None:
    """By the most trusted way of marking that the text uses. Where that repeats, the last one counts."""
    text = re.sub(r"\\boxed\{\s*+(?:\}|$)", "", text)  # an empty box quotes the instruction
    if _BOX.search(text):
        return Marked(re.sub("^- ", "-", " ".join((last_box(text) or "").split())))  # that is no bullet
    text = normalised(text)
    for find in (_after_hashes, _between_tags, _in_field):
        if (answer := find(text)) is not None:
            return _after_marker(answer) or Marked(answer, may_be_working=find is _between_tags)
    return _after_marker(text)


def last_box(text: str) -> str | None:
    """The content of the last box, or None if there is none or it is never closed.

    Boxes that stand side by side are joined into a list, so a model cannot be right with one of its guesses.
    """
    contents: list[str] = []
    end = len(text)
    openings = list(_BOX.finditer(text))
    for opening in reversed([each for each in openings if "boxed" in each[0]] or openings):
        box = _closed_box(opening, end)
        if box is None or (contents and not _joins_boxes(text[box[1] : end])):
            break
        contents.append(box[0].strip())
        end = opening.start()
    distinct = {bare_quantity(content) or comparable(content): content for content in reversed(contents)}
    return ", ".join(distinct.values()) if contents else None


def _joins_boxes(gap: str) -> bool:
    """A box on a later line, with no word before it, only repeats the answer."""
    return bool(
        _BETWEEN_BOXES.fullmatch(undecorated(gap)) and ("\n" not in gap or re.search(r"\w\w|或", gap))
    )


def _closed_box(opening: re.Match[str], end: int) -> tuple[str, int] | None:
    """Its content and where it ends, if that is before `end`."""
    if opening[1]:
        return opening[1], opening.end()
    depth = 1
    for brace in _BRACE.finditer(opening.string, opening.end(), end):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return opening.string[opening.end() : brace.start()], brace.end()
    return None


def _after_hashes(text: str) -> str | None:
    """Markdown's headings look like GSM8K's marker, but are words with more text below them."""
    found = list(_HASHES.finditer(text))
    if not found or (_HEADING.match(found[-1][1]) and found[-1].end() < len(text)):
        return None
    return found[-1][1]


def _between_tags(text: str) -> str | None:
    found = list(_TAGS.finditer(text))
    return (found[-1][2] or found[-1][4] or found[-1][6]).strip() if found else None


def _in_field(text: str) -> str | None:
    """Of a JSON object or a Python dict, which need not be whole or valid."""
    if not (fields := list(_ANSWER_FIELD.finditer(text)) or list(_RESULT_FIELD.finditer(text))):
        return None
    value, later = fields[-1][1], text[fields[-1].end() :].partition("}")[2]
    if _MARKER.search(later) or (fields[-1].re is _RESULT_FIELD and re.search(r"\d", later)):
        return None  # the object was a step on the way, such as a tool's reply
    with suppress(ValueError):
        if value.startswith('"') and not re.search(r"(?<!\\)\\[bft][a-z]", value):  # as in \frac
            return str(json.loads(value))
    return value.strip("\"' ")


def _after_marker(text: str) -> Marked | None:
    """A marker at the very end says nothing: the response was cut off there."""
    for marker in reversed(list(_MARKER.finditer(text))):
        start = marker.start()
        if _NO_STATEMENT.search(text, max(start - 20, 0), start):
            continue
        if not (rest := text[marker.end() :].lstrip("*_} ")):
            continue
        answer, *below = lines_of(re.sub("^> ", ">", rest)) or [rest]  # on this line, > opens no quotation
        return Marked(answer, "\n".join(below), may_be_working=not re.search(r"\d", text[:start]))
    return None
