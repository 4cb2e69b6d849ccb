"""An agent's logged episode as the report shows it: its messages in order, with what was sampled marked."""

import json
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

MOST_ENTRIES = 30  # that are shown of an episode, from both ends


class Entry(NamedTuple):
    """A message that the policy was given, or a turn that it sampled."""

    role: str
    text: str
    turn: int = 0  # numbered from 1
    num_tokens: int = 0
    is_cut_off: bool = False
    is_forked: bool = False  # the last turn's context does not go on from its tokens
    is_aside: bool = False  # its messages are no start of the last turn's


class Conversation(NamedTuple):
    opening: list[Entry]  # before the first turn
    entries: list[Entry | int]  # a number stands for as many that are left out
    num_turns: int
    tool_calls: int
    tool_errors: int


def conversation_of(row: Mapping[str, Any]) -> Conversation | None:
    if not (turns := _objects(row.get("turns"))):
        return None
    entries = list(_in_order(_objects(row.get("messages")), turns))
    opening = list(takewhile(lambda entry: not entry.turn and not entry.is_aside, entries))
    rest, half = entries[len(opening) :], MOST_ENTRIES // 2
    shown: list[Entry | int] = [*rest]
    if len(rest) > MOST_ENTRIES:
        shown[half:-half] = [len(rest) - MOST_ENTRIES]
    calls, errors = (n if isinstance(n := row.get(key), int) else 0 for key in ("tool_calls", "tool_errors"))
    return Conversation(opening, shown, len(turns), calls, errors)


def _in_order(messages: list[dict[str, Any]], turns: list[dict[str, Any]]) -> Iterator[Entry]:
    """Turns come in the order of their calls, each after those of its messages that are not yet shown."""
    last_ids = _ids(turns[-1], "prompt_ids") + _ids(turns[-1], "response_ids")
    unseen = 0  # the first of `messages` that is not yet shown
    for number, turn in enumerate(turns, 1):
        sampled = _ids(turn, "response_ids")
        ids = _ids(turn, "prompt_ids") + sampled
        before = turn.get("messages_before")
        is_aside, is_forked = not isinstance(before, int), last_ids[: len(ids)] != ids
        if isinstance(before, int):
            yield from map(_given, messages[unseen:before])
            # A turn that was continued stands for its message. After a fork, the message is only context.
            unseen = max(unseen, before + (not is_forked))
        else:
            own = _objects(turn.get("messages"))
            pairs = zip(own, messages[:unseen], strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            yield from (_given(message)._replace(is_aside=True) for message in own[shared:])
        is_cut_off = turn.get("finish_reason") == "length"
        yield Entry(
            "assistant", as_text(turn.get("text")), number, len(sampled), is_cut_off, is_forked, is_aside
        )
    yield from map(_given, messages[unseen:])


def _given(message: Mapping[str, Any]) -> Entry:
    calls = [call.get("function") for call in _objects(message.get("tool_calls"))]
    parts = map(as_text, [message.get("reasoning_content"), message.get("content"), *calls])
    role = " ".join(filter(None, (as_text(message.get("role")), as_text(message.get("name")))))
    return Entry(role, "\n".join(filter(None, parts)))


def _ids(turn: Mapping[str, Any], key: str) -> list[int]:
    return ids if isinstance(ids := turn.get(key), list) else []


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str:
    """A label or a message's content may be a number, a list or an object."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
