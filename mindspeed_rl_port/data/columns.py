"""Finds the conversation, the label and the answers in a row. The caller adds the row's place to errors."""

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

Message = dict[str, Any]

# For each key of `map_keys`, the columns tried when it is not set.
USUAL_COLUMNS = {
    "prompt": ("prompt", "question", "problem", "instruction", "messages", "conversations", "问题"),
    "query": ("input",),
    "system": ("system",),
    "history": ("history",),
    "response": ("response", "output", "completion", "answer", "labels", "答案"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
LABEL_COLUMNS = (
    "labels",
    "reward_model.ground_truth",
    "answer",
    "response",
    "output",
    "label",
    "ground_truth",
    "答案",
)
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {"human": "user", "gpt": "assistant"}


class EmptyError(UserError):
    """The row lacks its prompt, its label or a reply."""


@lru_cache(maxsize=256)
def folded(name: str) -> str:
    """Case and spacing do not tell columns apart."""
    return "_".join(name.replace("\ufeff", "").replace("\u200b", "").replace("-", " ").casefold().split())


class Cells(dict[str, Any]):
    """A row whose numbers are text, as a spreadsheet spelled them."""

    may_have_decimal_comma = False


class Columns:
    """One row, read through `map_keys`."""

    def __init__(self, values: Mapping[str, Any], map_keys: Mapping[str, str | None]) -> None:
        self.values = values
        self._map_keys = map_keys
        self._spellings: dict[str, list[str]] = {}
        for name in values:
            self._spellings.setdefault(folded(name), []).append(name)

    def prompt(self) -> list[Message]:
        """The conversation so far. A final assistant message is a prefilled reply."""
        column = self._require("prompt")
        value, query = self._get(column), self._find("query")
        if isinstance(value, list):
            return self._with_context(_messages(value, column))
        parts = [_text(value, column)]
        if query is not None and folded(query) != folded(column):
            parts.append(_text(self._get(query), query))
        if not "".join(parts).strip():
            raise EmptyError(f"the column '{column}' is empty. Fill it in or remove the row.")
        return self._with_context([{"role": "user", "content": "\n".join(filter(None, parts))}])

    def label(self, required: bool) -> str:
        """The label as text. `required` says that a built-in verifier will compare answers with it."""
        column = (self._require if required else self._find)("response", LABEL_COLUMNS)
        if column is None:
            return ""
        value = self._get(column)
        is_wrapped = isinstance(value, dict) and folded(column) == "reward_model" and "ground_truth" in value
        if is_wrapped and (required or _is_set(value["ground_truth"])):
            value = value["ground_truth"]
        if isinstance(value, str) and isinstance(self.values, Cells):
            value = _spreadsheet_label(value, self.values.may_have_decimal_comma)
        if not required:
            return _any_text(value[0] if isinstance(value, list) and len(value) == 1 else value, column)
        items = value if isinstance(value, list) else [value]
        texts = [_text(item, column) for item in items if _is_set(item) and item not in ([], {})]
        if not (answers := [text for text in dict.fromkeys(texts) if text.strip()]):
            raise EmptyError(f"the label '{column}' is empty. Fill it in or remove the row.")
        # Several right answers are marked as such, since the label [1, 2] may be an interval.
        return answers[0] if len(answers) == 1 else json.dumps({"any_of": answers}, ensure_ascii=False)

    def demonstration(self) -> list[Message]:
        """A conversation that holds at least one reply to learn."""
        if "prompt" not in self._map_keys and isinstance(self._get("messages"), list):
            # Chat data sets often repeat their first question in a `prompt` column.
            messages = self._with_context(_messages(self._get("messages"), "messages"))
        else:
            messages = self.prompt()
        replied = any(message["role"] == "assistant" for message in messages)
        is_complete = messages[-1]["role"] == "assistant" or (replied and self._find("response") is None)
        if is_complete and not self._map_keys.get("response"):
            return messages
        return messages + self._replies(self._require("response"))

    def pair(self) -> tuple[list[Message], Message, Message]:
        """The shared conversation, the chosen reply and the rejected one."""
        chosen, rejected = (self._replies(self._require(key)) for key in ("chosen", "rejected"))
        shared = chosen[:-1]
        if shared != rejected[:-1]:
            raise UserError("chosen and rejected differ before their last message. Only the last may differ.")
        repeats_prompt = bool(shared) and shared[0]["role"] != "assistant"
        prompt = self._with_context(shared) if repeats_prompt else self.prompt() + shared
        return prompt, chosen[-1], rejected[-1]

    def text(self, column: str) -> str:
        """Any column as text, for a format that holds nothing else."""
        return _any_text(value, column) if _is_set(value := self._get(column)) else ""

    def _get(self, column: str) -> Any:
        """None if the row lacks it. `a.b` is also the key `b` within the column `a`."""
        if column in self.values:
            return self.values[column]
        names = self._spellings.get(folded(column), [])
        if len(names) > 1:
            raise UserError(f"'{names[0]}' and '{names[1]}' could both be the column '{column}'. Rename one.")
        if names or "." not in column:
            return self.values[names[0]] if names else None
        outer, _, key = column.rpartition(".")
        return parent.get(key) if isinstance(parent := self._get(outer), dict) else None

    def _replies(self, column: str) -> list[Message]:
        value = self._get(column)
        if not isinstance(value, list | dict):
            return [{"role": "assistant", "content": _text(value, column)}]
        messages = _messages(value if isinstance(value, list) else [value], column)
        if messages[-1]["role"] != "assistant":
            raise UserError(f"the column '{column}' must end with an assistant message.")
        return messages

    def _with_context(self, messages: list[Message]) -> list[Message]:
        """Put the system and history columns before the messages. Their own system message wins."""
        own = 1 if messages[0]["role"] == "system" else 0
        system, earlier = messages[:own], []
        if not own and (column := self._find("system")) and (text := _text(self._get(column), column)):
            system = [{"role": "system", "content": text}]
        if (column := self._find("history")) and self._get(column):
            earlier = _history(self._get(column), column)
        return system + earlier + messages[own:]

    def _candidates(self, key: str, usual: tuple[str, ...]) -> tuple[str, ...]:
        if key not in self._map_keys:
            return usual or USUAL_COLUMNS[key]
        column = self._map_keys[key]
        return (column,) if column else ()

    def _find(self, key: str, usual: tuple[str, ...] = ()) -> str | None:
        return next((name for name in self._candidates(key, usual) if _is_set(self._get(name))), None)

    def _require(self, key: str, usual: tuple[str, ...] = ()) -> str:
        if column := self._find(key, usual):
            return column
        tried = ", ".join(self._candidates(key, usual)) or "none, as map_keys turns it off"
        present = ", ".join(repr(name) for name, value in self.values.items() if _is_set(value))
        raise EmptyError(
            f"found no {'label' if usual else key} (columns tried: {tried}). "
            f"The row has values in {present}. Fill it in, or name its column with map_keys.{key}."
        )


def has_text(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def _text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal):
        digits = format(Decimal(str(value)), "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    raise UserError(f"the column '{column}' must hold text or a number, not {value!r:.60}.")


def _any_text(value: Any, column: str) -> str:
    is_nested = isinstance(value, list | dict)
    return json.dumps(value, ensure_ascii=False, default=str) if is_nested else _text(value, column)


def _spreadsheet_label(text: str, may_have_decimal_comma: bool) -> str:
    """A number as a spreadsheet or a data frame spells it becomes what JSON's number would give."""
    text = text.strip()
    if re.fullmatch(r"[-\uff0d]?\d+([.\uff0e]\d+)?", text):  # perhaps in full-width digits
        text = unicodedata.normalize("NFKC", text)
    if scientific := re.fullmatch(r"-?\d(?:\.(\d+))?[eE]([-+]\d{2,3})", text):
        if int(scientific[2]) > max(10, len(scientific[1] or "")):  # where Excel starts to round
            raise UserError(
                f"the label '{text}' may have lost digits when it was saved. Write it out in full."
            )
        return _text(Decimal(text), "")
    if may_have_decimal_comma and re.fullmatch(r"-?\d+(\.\d{3})*,\d+", text):
        raise UserError(
            f"in a file with semicolons, the comma in the label '{text}' may be a decimal point. "
            "Write the number with a point and no grouping, or save the file with commas between cells."
        )
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)  # one fraction or gap makes a data frame's column float


def _history(turns: Any, column: str) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise UserError(
            f"the column '{column}' must be a list of [question, reply] pairs. To have it ignored, rename it."
        )
    return [
        {"role": role, "content": _text(content, column)}
        for turn in turns
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]


def _messages(values: list[Any], column: str) -> list[Message]:
    if not values:
        raise EmptyError(f"the column '{column}' holds no message. Fill it in or remove the row.")
    return [_message(value, f"message {number} of '{column}'") for number, value in enumerate(values, 1)]


def _message(value: Any, place: str) -> Message:
    if isinstance(value, dict) and value.get("role") not in _ROLES:
        value = _in_standard_form(value)
    if not isinstance(value, dict) or value.get("role") not in _ROLES:
        raise UserError(f"{place} needs a role ({', '.join(_ROLES)}) and content, but is {value!r:.80}.")
    # Parquet gives every message every key, with nulls that templates would take for values.
    message = {key: item for key, item in value.items() if item is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    with suppress(TypeError, KeyError):  # a part that is not text is refused below
        content = "".join(part["text"] for part in content) if isinstance(content, list) else content
    if not isinstance(content, str | int | float):
        error = EmptyError if content is None and "content" in value else UserError
        raise error(f"{place} needs text as its content, but has {content!r:.60}.")
    return {**message, "content": _text(content, place)}


def _in_standard_form(message: dict[str, Any]) -> Message:
    """Also takes ShareGPT's {"from": "human", "value": ...}, and capital letters."""
    keys = {"from": "role", "value": "content"}
    message = {
        keys.get(name := folded(str(key)), name): item
        for key, item in sorted(message.items(), key=lambda entry: entry[1] is not None)  # a null never wins
    }
    role = str(message.get("role")).strip().lower()
    return {**message, "role": _OTHER_ROLE_NAMES.get(role, role)}
