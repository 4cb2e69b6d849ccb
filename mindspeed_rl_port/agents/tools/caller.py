"""Runs the model's calls, under limits that all episodes share."""

import asyncio
import os
import re
from collections.abc import Awaitable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote_plus

from mindspeed_rl_port.agents.failures import EpisodeError
from mindspeed_rl_port.agents.tools.outages import outage_in
from mindspeed_rl_port.agents.tools.tool import Tool, ToolError
from mindspeed_rl_port.errors import Note

T = TypeVar("T")
_GRACE_SECONDS = 0.05
_SECRET_NAME = re.compile(r"(?i)(KEY|TOKEN|SECRET|PASSWORD)(_|$)")
_SHORTEST_SECRET = 8  # a shorter value may be any word of an error


class Result(NamedTuple):
    text: str
    is_error: bool = False


class Caller:
    def __init__(self, concurrency: int, timeout: float, note: Note) -> None:
        self._concurrency, self._timeout, self._note = concurrency, timeout, note
        self._places: dict[tuple[asyncio.AbstractEventLoop, str], asyncio.Semaphore] = {}
        self._noted: set[str] = set()

    async def call(self, tools: Mapping[str, Tool], name: str, arguments: Any) -> Result:
        """Raises `EpisodeError` if the outcome says nothing about the model's call."""
        if name not in tools:
            return Result(f"Error: there is no tool '{name}'. The tools are: {', '.join(tools)}.", True)
        if not isinstance(arguments, dict):
            return Result("Error: the arguments must be a JSON object.", True)
        tool = tools[name]
        async with self._places_of(tool):
            return await within(
                tool.timeout or self._timeout, f"the tool '{name}'", self._run(tool, arguments)
            )

    def note_once(self, subject: str, text: str) -> None:
        if subject not in self._noted:
            self._noted.add(subject)
            self._note(text)

    async def _run(self, tool: Tool, arguments: dict[str, Any]) -> Result:
        try:
            return Result(await tool.call(arguments))
        except EpisodeError:
            raise
        except ToolError as error:
            return Result(str(error), True)
        except Exception as error:
            if outage := outage_in(error):
                raise EpisodeError(f"the tool '{tool.name}' has an outage: {described(outage)}") from error
            # A mistake in the tool itself looks the same, and the model would be trained on it unseen.
            self.note_once(
                tool.name,
                f"The tool '{tool.name}' raised {described(error)!r:.200}. The model is sent such errors "
                "as text, and tool_errors/ratio counts them.",
            )
            return Result(f"Error: {described(error)}", True)

    def _places_of(self, tool: Tool) -> asyncio.Semaphore:
        """A semaphore belongs to one loop, and each evaluation has its own beside training's."""
        self._places = {key: places for key, places in self._places.items() if not key[0].is_closed()}
        key = asyncio.get_running_loop(), tool.name
        return self._places.setdefault(key, asyncio.Semaphore(tool.limit or self._concurrency))


async def within(seconds: float, subject: str, work: Awaitable[T]) -> T:
    """Gives `work` up after `seconds`, and does not wait for it to end, since a thread cannot be stopped."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            # This loop stands still while the sampler works, so an answer that came in time may be unread.
            await asyncio.wait([task], timeout=_GRACE_SECONDS)
        if not task.done():
            raise EpisodeError(
                f"{subject} did not answer within {seconds:g} seconds (rl_config.tool_timeout)"
            )
        return task.result()
    finally:
        task.cancel()


def described(error: BaseException) -> str:
    return without_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))


def without_secrets(text: str, settings: str = "") -> str:
    """A client's error quotes its URL or header, and would carry a key to the logs and to the model.

    A variable counts as a secret if its name says so, or if its value is part of `settings`.
    """
    for name, written in sorted(os.environ.items(), key=lambda variable: -len(variable[1])):
        value = written.strip()
        if len(value) >= _SHORTEST_SECRET and (_SECRET_NAME.search(name) or value in settings):
            text = text.replace(value, f"${{{name}}}").replace(quote_plus(value), f"${{{name}}}")
    return text
