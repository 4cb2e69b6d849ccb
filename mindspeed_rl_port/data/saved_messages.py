"""Messages that were saved as text: as JSON, or as Python prints them."""

import re
from typing import Any

from mindspeed_rl_port.data.cells import folded, parsed

_MESSAGES = re.compile(
    r"""(?is)\s*(\[\s*)?\{\s*["']((value|name|tool_calls)["'].*["'](role|from)|role|from|content)["']\s*:"""
)
_REPLY_ROLES = ("assistant", "gpt", "model")
_ROLES = ("system", "developer", "user", "human", *_REPLY_ROLES)


def begins_like_messages(value: Any) -> bool:
    """Also true of a list in which each message is a text of its own."""
    text = value[0] if isinstance(value, list) and value else value
    return isinstance(text, str) and bool(_MESSAGES.match(text))


def saved_messages(value: Any, is_reply: bool = False) -> list[Any] | None:
    """None if the text is anything else, such as a JSON answer that has a key called `role`."""
    items = [parsed(str(text)) for text in value] if isinstance(value, list) else parsed(value)
    items = items if isinstance(items, list) else [items]
    if not items or not all(isinstance(item, dict) for item in items):
        return None
    first = {folded(str(key)): item for key, item in items[0].items()}
    role = str(first.get("role") or first.get("from")).lower()
    is_message = role in (_REPLY_ROLES if is_reply else _ROLES) and first.keys() & {
        "content",
        "value",
        "tool_calls",
    }
    return items if is_message else None
