"""Finds the conversation, the label and the answers in a row. The caller adds the row's place to errors."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mindspeed_rl_port.data.cells import (
    Cells,
    EmptyError,
    UnwantedError,
    any_text,
    cell_text,
    folded,
    is_filled,
    is_set,
    look_up,
    parsed,
    spreadsheet_label,
    truth_of,
)
from mindspeed_rl_port.data.column_choice import (
    CONVERSATION_COLUMNS,
    LABEL_COLUMNS,
    REPLY_COLUMNS,
    USUAL_COLUMNS,
    Choice,
)
from mindspeed_rl_port.data.messages import Message, read_history, read_messages
from mindspeed_rl_port.data.saved_messages import begins_like_messages, saved_messages
from mindspeed_rl_port.errors import UserError


class Columns:
    """One row, read through the columns that were chosen for its file."""

    def __init__(self, values: Mapping[str, Any], choice: Choice) -> None:
        self.values = values
        self.used: set[tuple[str, str]] = set()  # each `map_keys` key and column that has been read
        self._choice, self._map_keys = choice, choice.survey.map_keys

    def cell(self, column: str) -> Any:
        return look_up(self.values, column)

    def check_wanted(self) -> None:
        if column := self._find("keep"):
            if (is_wanted := truth_of(self._read("keep", column))) is None:
                raise UserError(
                    f"the column '{column}' must be true or false, not {self.cell(column)!r:.60}."
                )
            if not is_wanted:
                raise UnwantedError(
                    f"'{column}' is false, which marks a reply as bad. "
                    "If it means something else, set map_keys.keep to null."
                )

    def missing_label(self) -> str | None:
        """The label's column, if the file has one and this row has nothing in it."""
        columns = self._choice.columns["response"]
        if any(is_filled(self.cell(column)) for column in columns):
            return None
        return next((column for column in columns if folded(column) in self._choice.survey.names), None)

    def check_not_only_replied(self, label: str) -> None:
        """A row without its label may be for a reward that needs none, but hardly if a model answered it."""
        replies = [column for column in REPLY_COLUMNS if is_filled(self.cell(column))]
        if replies and "response" not in self._map_keys:
            raise UnwantedError(
                f"the label '{label}' is empty, and '{replies[0]}' may be any model's reply. To keep such "
                "rows, name the label's column with map_keys.response."
            )

    def is_from_conversation(self) -> bool:
        return folded(self._require("prompt")) in CONVERSATION_COLUMNS

    def prompt(self, required: bool = True) -> list[Message]:
        """The conversation so far. A final assistant message is a prefilled reply."""
        if not required:
            with suppress(EmptyError):
                return self.prompt()
            return self._with_context([{"role": "user", "content": ""}])
        column = self._require("prompt")
        value, query = self._messages_or_text("prompt", column), self._find("query")
        if isinstance(value, list):
            return self._with_context(read_messages(value, column))
        parts = [cell_text(value, column)]
        if query is not None and folded(query) != folded(column):
            extra = cell_text(self._read("query", query), query)
            is_repeat = query == "context" and not self._map_keys.get("query") and extra.strip() in parts[0]
            parts += [] if is_repeat else [extra]
        if not "".join(parts).strip():
            raise EmptyError(f"the column '{column}' is empty. Fill it in or remove the row.")
        return self._with_context([{"role": "user", "content": "\n".join(filter(None, parts))}])

    def label(self, required: bool) -> str:
        """The label as text. `required` says that a built-in verifier will compare answers with it."""
        column = self._require("response", "label") if required else self._find("response")
        if column is None:
            return ""
        value = self._read("response", column)
        is_wrapped = isinstance(value, dict) and folded(column) == "reward_model" and "ground_truth" in value
        if is_wrapped and (required or is_set(value["ground_truth"])):
            value = value["ground_truth"]
        if required and column in REPLY_COLUMNS and _are_messages(self._messages_or_text("response", column)):
            value = self._replies("response")[-1]["content"]
        if isinstance(value, str) and isinstance(self.values, Cells):
            value = spreadsheet_label(value, self.values.may_have_decimal_comma)
        if not required:
            return any_text(value[0] if isinstance(value, list) and len(value) == 1 else value, column)
        items = value if isinstance(value, list) else [value]
        texts = [cell_text(item, column) for item in items if is_filled(item)]
        if not (answers := list(dict.fromkeys(texts))):
            raise EmptyError(f"the label '{column}' is empty. Fill it in or remove the row.")
        # Several right answers are marked as such, since the label [1, 2] may be an interval.
        return answers[0] if len(answers) == 1 else json.dumps({"any_of": answers}, ensure_ascii=False)

    def demonstration(self) -> list[Message]:
        """A conversation that holds at least one reply to learn."""
        messages = self.prompt()
        replied = any(message["role"] == "assistant" for message in messages)
        is_complete = messages[-1]["role"] == "assistant" or (replied and self._find("response") is None)
        if is_complete and not self._map_keys.get("response"):
            return messages
        return messages + self._replies("response")

    def pair(self) -> tuple[list[Message], Message, Message]:
        """The shared conversation, the chosen reply and the rejected one."""
        chosen, rejected = self._replies("chosen"), self._replies("rejected")
        shared = chosen[:-1]
        if shared != rejected[:-1]:
            raise UserError("chosen and rejected differ before their last message. Only the last may differ.")
        repeats_prompt = bool(shared) and shared[0]["role"] != "assistant"
        prompt = self._with_context(shared) if repeats_prompt else self.prompt() + shared
        return prompt, chosen[-1], rejected[-1]

    def text(self, column: str) -> str:
        """Any column as text, for a format that holds nothing else."""
        return any_text(value, column) if is_set(value := self.cell(column)) else ""

    def _replies(self, key: str) -> list[Message]:
        column = self._require(key)
        value = self._messages_or_text(key, column)
        if not isinstance(value, list):
            return [{"role": "assistant", "content": cell_text(value, column)}]
        messages = read_messages(value, column)
        if messages[-1]["role"] != "assistant":
            raise UserError(f"the column '{column}' must end with an assistant message.")
        return messages

    def _with_context(self, messages: list[Message]) -> list[Message]:
        """Put the system and history columns before the messages. Their own system message wins."""
        own = 1 if messages[0]["role"] == "system" else 0
        system, earlier = messages[:own], []
        column = None if own else self._find("system")
        if column and (text := cell_text(self._read("system", column), column)):
            system = [{"role": "system", "content": text}]
        if column := self._find("history"):
            turns = self._read("history", column)
            turns = parsed(turns) if isinstance(turns, str) and parsed(turns) is not None else turns
            if turns:
                earlier = (read_messages if _are_messages(turns) else read_history)(turns, column)
        return system + earlier + messages[own:]

    def _messages_or_text(self, key: str, column: str) -> Any:
        value = self._read(key, column)
        if isinstance(value, dict):
            return [value]
        if folded(column) in CONVERSATION_COLUMNS and isinstance(value, str) and _begins_like_json(value):
            messages = parsed(value) if isinstance(parsed(value), list) else saved_messages(value)
        elif begins_like_messages(value) and self._choice.holds_saved_messages(key, column):
            messages = saved_messages(value)
        else:
            return value
        if messages is None:
            raise UserError(f"the column '{column}' holds messages as text, but this cell is not whole JSON.")
        return messages

    def _read(self, key: str, column: str) -> Any:
        self.used.add((key, column))
        return self.cell(column)

    def _find(self, key: str) -> str | None:
        columns = [column for column in self._choice.columns[key] if is_set(self.cell(column))]
        return max(columns, key=lambda column: is_filled(self.cell(column)), default=None)

    def _require(self, key: str, part: str = "") -> str:
        if column := self._find(key):
            return column
        usual = () if key in self._map_keys else LABEL_COLUMNS if part else USUAL_COLUMNS[key]
        tried = ", ".join(self._choice.columns[key] or usual) or "none, as map_keys turns it off"
        present = ", ".join(repr(name) for name, value in self.values.items() if is_set(value))
        raise EmptyError(
            f"found no {part or key} (columns tried: {tried}). "
            f"The row has values in {present}. Fill it in, or name its column with map_keys.{key}."
        )


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _begins_like_json(text: str) -> bool:
    return begins_like_messages(text) or "".join(text[:20].split()).startswith(("[{", "[]"))
