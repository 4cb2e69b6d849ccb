"""Messages as data sets write them, brought into the form that chat templates take."""

from contextlib import suppress
from typing import Any

from mindspeed_rl_port.data.cells import EmptyError, cell_text, folded
from mindspeed_rl_port.errors import UserError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {"human": "user", "gpt": "assistant"}


def has_text(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))


def read_history(turns: Any, column: str) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise UserError(
            f"the column '{column}' must be a list of [question, reply] pairs. To have it ignored, rename it."
        )
    return [
        {"role": role, "content": cell_text(content, column)}
        for turn in turns
        for role, content in zip(("user", "assistant"), turn, strict=True)
    ]


def read_messages(values: list[Any], column: str) -> list[Message]:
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
    return {**message, "content": cell_text(content, place)}


def _in_standard_form(message: dict[str, Any]) -> Message:
    """Also takes ShareGPT's {"from": "human", "value": ...}, and capital letters."""
    keys = {"from": "role", "value": "content"}
    message = {
        keys.get(name := folded(str(key)), name): item
        for key, item in sorted(message.items(), key=lambda entry: entry[1] is not None)  # a null never wins
    }
    role = str(message.get("role")).strip().lower()
    return {**message, "role": _OTHER_ROLE_NAMES.get(role, role)}
