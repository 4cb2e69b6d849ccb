"""What a tool returns, as the text that the model reads."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_jsonable_python

from mindspeed_rl_port.agents.failures import EpisodeError

_MEDIA = ("image", "image_url", "audio", "video")


def as_text(result: Any) -> str:
    if isinstance(result, bytes):
        return result.decode(errors="replace")
    if isinstance(result, Iterator):  # it could block, or never end
        raise EpisodeError(f"a tool or an environment returned a {type(result).__name__}. Return a list")
    if getattr(result, "ndim", 0) and hasattr(result, "__dlpack__"):  # a long array prints only its ends
        result = result.tolist()
    if isinstance(result, list) and result and all(map(_is_content_block, result)):
        if media := [block["type"] for block in result if block["type"] in _MEDIA]:
            raise EpisodeError(
                f"a tool or an environment returned {media[0]} content, and the model reads only text"
            )
        return "\n".join(block["text"] for block in result)
    if isinstance(result, dict | list | tuple):
        return json.dumps(to_jsonable_python(result, fallback=_plain), ensure_ascii=False)
    return str(result)


def truncated(text: str, limit: int | None, side: str) -> str:
    """As in MindSpeed-RL, `side` names the part that is kept, except that `middle` is the part that goes."""
    if limit is None or len(text) <= limit:
        return text
    if side == "left":
        return f"{text[:limit]}...(truncated)"
    if side == "right":
        return f"(truncated)...{text[len(text) - limit :]}"
    return f"{text[: limit // 2]}...(truncated)...{text[len(text) - limit // 2 :]}"


def _is_content_block(item: Any) -> bool:
    """A part of a chat message. A search result may well have a `type` too, among other keys."""
    if not isinstance(item, dict) or item.get("type") not in ("text", *_MEDIA):
        return False
    return item.keys() == {"type", item["type"]} and (item["type"] != "text" or isinstance(item["text"], str))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # numpy's and torch's have it
