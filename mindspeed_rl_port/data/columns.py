"""Finds the conversation, the label and the answers in a row. The caller adds the row's place to errors."""

import json
from collections.abc import Mapping
from typing import Any

from mindspeed_rl_port.data.cells import (
    Cells,
    EmptyError,
    any_text,
    cell_text,
    folded,
    is_set,
    spreadsheet_label,
)
from mindspeed_rl_port.data.messages import Message, read_history, read_messages
from mindspeed_rl_port.errors import UserError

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
            return self._with_context(read_messages(value, column))
        parts = [cell_text(value, column)]
        if query is not None and folded(query) != folded(column):
            parts.append(cell_text(self._get(query), query))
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
        if is_wrapped and (required or is_set(value["ground_truth"])):
            value = value["ground_truth"]
        if isinstance(value, str) and isinstance(self.values, Cells):
            value = spreadsheet_label(value, self.values.may_have_decimal_comma)
        if not required:
            return any_text(value[0] if isinstance(value, list) and len(value) == 1 else value, column)
        items = value if isinstance(value, list) else [value]
        texts = [cell_text(item, column) for item in items if is_set(item) and item not in ([], {})]
        if not (answers := [text for text in dict.fromkeys(texts) if text.strip()]):
            raise EmptyError(f"the label '{column}' is empty. Fill it in or remove the row.")
        # Several right answers are marked as such, since the label [1, 2] may be an interval.
        return answers[0] if len(answers) == 1 else json.dumps({"any_of": answers}, ensure_ascii=False)

    def demonstration(self) -> list[Message]:
        """A conversation that holds at least one reply to learn."""
        if "prompt" not in self._map_keys and isinstance(self._get("messages"), list):
            # Chat data sets often repeat their first question in a `prompt` column.
            messages = self._with_context(read_messages(self._get("messages"), "messages"))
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
        return any_text(value, column) if is_set(value := self._get(column)) else ""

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
            return [{"role": "assistant", "content": cell_text(value, column)}]
        messages = read_messages(value if isinstance(value, list) else [value], column)
        if messages[-1]["role"] != "assistant":
            raise UserError(f"the column '{column}' must end with an assistant message.")
        return messages

    def _with_context(self, messages: list[Message]) -> list[Message]:
        """Put the system and history columns before the messages. Their own system message wins."""
        own = 1 if messages[0]["role"] == "system" else 0
        system, earlier = messages[:own], []
        if not own and (column := self._find("system")) and (text := cell_text(self._get(column), column)):
            system = [{"role": "system", "content": text}]
        if (column := self._find("history")) and self._get(column):
            earlier = read_history(self._get(column), column)
        return system + earlier + messages[own:]

    def _candidates(self, key: str, usual: tuple[str, ...]) -> tuple[str, ...]:
        if key not in self._map_keys:
            return usual or USUAL_COLUMNS[key]
        column = self._map_keys[key]
        return (column,) if column else ()

    def _find(self, key: str, usual: tuple[str, ...] = ()) -> str | None:
        return next((name for name in self._candidates(key, usual) if is_set(self._get(name))), None)

    def _require(self, key: str, usual: tuple[str, ...] = ()) -> str:
        if column := self._find(key, usual):
            return column
        tried = ", ".join(self._candidates(key, usual)) or "none, as map_keys turns it off"
        present = ", ".join(repr(name) for name, value in self.values.items() if is_set(value))
        raise EmptyError(
            f"found no {'label' if usual else key} (columns tried: {tried}). "
            f"The row has values in {present}. Fill it in, or name its column with map_keys.{key}."
        )
