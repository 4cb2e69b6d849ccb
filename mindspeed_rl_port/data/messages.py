"""Messages as data sets write them, brought into the form that chat templates take."""

from collections.abc import Sequence
from typing import Any

from mindspeed_rl_port.data.cells import EmptyError, any_text, cell_text, folded, is_set
from mindspeed_rl_port.data.thinking import CLOSE
from mindspeed_rl_port.data.tool_calls import calls_in, read_calls, structured
from mindspeed_rl_port.errors import UserError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALLER = "function_call"  # ShareGPT's role for an assistant's message that holds only calls
_OTHER_ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool_call", "tool_calls"), _CALLER),
    **dict.fromkeys(("function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_KEYS = ("tool_calls", "function_call")
_TEXT_PARTS, _CALL_PARTS = ("text", "input_text", "output_text"), ("tool_call", "tool_use", "function_call")
_MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios")
# The keys with which OpenAI's format and other trainers weigh a reply. `masked` says the opposite.
_WEIGHT_KEYS = (
    *("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask"),
    *("train", "training", "trainable", "masked"),
)
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def has_text(message: Message) -> bool:
    return bool(message["content"].strip() or any(map(message.get, (*_CALL_KEYS, *_REASONING_KEYS))))


def needs_template(message: Message) -> bool:
    return bool(message.get("tool_calls") or message.get("reasoning_content"))


def split_prefill(messages: Sequence[Message]) -> tuple[list[Message], Message | None]:
    """A prompt's final assistant message is the start of its reply."""
    if messages and messages[-1]["role"] == "assistant":
        return list(messages[:-1]), messages[-1]
    return list(messages), None


def weight_of(message: Message) -> float:
    """0 for a reply that is marked as not to be learned, and 1 for one with no mark."""
    weight = 1.0
    for key in _WEIGHT_KEYS:
        if is_set(mark := message.get(key)) and (text := str(mark).strip().lower()):
            try:
                value = float(_TRUTHS.get(text, text))
            except ValueError:
                raise UserError(f"a reply's {key} must be 0 or 1, or false or true: {mark!r:.60}.") from None
            weight *= 1 - value if key == "masked" else value
    return weight


def with_standard_keys(message: Message) -> Message:
    """Calls and reasoning under one name each. Templates take an empty one for a value, so it goes."""
    standard = {key: item for key, item in message.items() if key not in (*_CALL_KEYS, *_REASONING_KEYS)}
    if len(standard) == len(message):
        return message
    if reasoning := next(filter(None, map(message.get, _REASONING_KEYS)), None):
        standard["reasoning_content"] = any_text(reasoning, "reasoning_content")
    if calls := read_calls(next(filter(None, map(message.get, _CALL_KEYS)), [])):
        standard["tool_calls"] = calls
    return standard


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
    messages: list[Message] = []
    for number, value in enumerate(values, 1):
        message = _message(value, f"message {number} of '{column}'")
        if message["role"] == _CALLER:
            message = _caller(message)
            if messages and _are_one_turn(messages[-1], message):
                earlier = messages.pop()
                calls = read_calls(earlier.get("tool_calls") or []) + message["tool_calls"]
                message = message | earlier | {"tool_calls": calls}
        messages.append(message)
    return messages


def _message(value: Any, place: str) -> Message:
    if not isinstance(value, dict) or value.get("role") not in _ROLES or "content" not in value:
        value = _in_standard_form(structured(value), place)
    # Parquet gives every message every key, with nulls that templates would take for values.
    message = {key: item for key, item in value.items() if item is not None}
    content = message.get("content")
    if media := next(filter(message.get, _MEDIA_KEYS), None):
        raise UserError(f"{place} has '{media}', but only text can be trained on. Remove the row.")
    if isinstance(content, list | dict):
        parts = content if isinstance(content, list) else [content]
        if message["role"] in ("tool", _CALLER) and not all(_part_text(part) is not None for part in parts):
            return message | {"content": any_text(content, place)}  # a result or a call, as an object
        return _with_parts(message, parts, place)
    if not is_set(content) and has_text(message | {"content": ""}):
        content = ""
    if not isinstance(content, str | int | float):
        error = EmptyError if content is None and "content" in value else UserError
        raise error(f"{place} needs text as its content, but has {content!r:.60}.")
    return message | {"content": cell_text(content, place)}


def _in_standard_form(value: Any, place: str) -> Message:
    message = _renamed(value) if isinstance(value, dict) else {}
    role = folded(str(message.get("role")))
    if (role := _OTHER_ROLE_NAMES.get(role, role)) not in (*_ROLES, _CALLER):
        raise UserError(f"{place} needs a role ({', '.join(_ROLES)}) and content, but is {value!r:.80}.")
    return message | {"role": role}


def _renamed(message: dict[str, Any]) -> Message:
    """Also takes ShareGPT's {"from": "human", "value": ...}, and capital letters."""
    keys = {"from": "role", "value": "content"}
    return {
        keys.get(name := folded(str(key)), name): item
        for key, item in sorted(message.items(), key=lambda entry: entry[1] is not None)  # a null never wins
    }


def _with_parts(message: Message, parts: list[Any], place: str) -> Message:
    """Content as a list of parts: text, reasoning and calls."""
    message = message | {"content": ""}
    for part in parts:
        kind, text = part.get("type") if isinstance(part, dict) else None, _part_text(part)
        if kind in _CALL_PARTS and (calls := calls_in(part.get("value") or part)):
            message["tool_calls"] = read_calls(message.get("tool_calls") or []) + calls
        elif text is None:
            what = f"a part of the type {kind!r:.40}" if kind else f"the part {part!r:.60}"
            raise UserError(f"{place} has {what}, but only text can be trained on. Remove it, or the row.")
        else:
            key = "reasoning_content" if kind in _REASONING_KEYS else "content"
            message[key] = f"{message.get(key, '')}{text}"
    return message


def _part_text(part: Any) -> str | None:
    if not isinstance(part, dict):
        return None
    kind = part.get("type")
    keys = ["text"]
    if kind in (*_TEXT_PARTS, *_REASONING_KEYS):  # the value of another kind may be an image's path
        keys += ["value", "content", kind]
    if any(map(part.get, _MEDIA_KEYS)) or kind in _MEDIA_KEYS:
        return None
    return next((part[key] for key in keys if isinstance(part.get(key), str)), None)


def _caller(message: Message) -> Message:
    """Its calls may follow a think block. Text that names no function stays the reply's text."""
    thought, closed, rest = message["content"].rpartition(CLOSE)
    if calls := calls_in(message["content"]):
        return message | {"role": "assistant", "content": "", "tool_calls": calls}
    if calls := calls_in(rest):
        return message | {"role": "assistant", "content": thought + closed, "tool_calls": calls}
    return message | {"role": "assistant"}


def _are_one_turn(earlier: Message, caller: Message) -> bool:
    """Some data sets give each call of a turn a message of its own."""
    only_calls = "tool_calls" in caller and not caller["content"]
    return only_calls and earlier["role"] == "assistant" and weight_of(earlier) == weight_of(caller)
