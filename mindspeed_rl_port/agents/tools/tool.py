"""A tool, as every source of tools gives it to the loop."""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

episode_row: ContextVar[Mapping[str, Any]] = ContextVar("episode_row")  # as a `Tool.call` finds it


class OutageError(Exception):
    """The service behind a tool is down. The episode fails, and is not trained on."""


class ToolError(Exception):
    """A call went wrong, and the model is told so in exactly these words."""


@dataclass(frozen=True)
class Tool:
    name: str
    schema: dict[str, Any]  # OpenAI's {"type": "function", "function": {"name", "description", "parameters"}}
    # Takes the model's arguments, and is awaited on the controller's loop, so it must not block.
    # An `OutageError` fails the episode, and any other exception goes back to the model as text.
    call: Callable[[dict[str, Any]], Awaitable[str]]
    limit: int | None = None  # calls at once over all episodes; None means `rl_config.tool_concurrency`
    timeout: float | None = None  # seconds for one call; None means `rl_config.tool_timeout`
