"""The tools of MCP servers. All episodes share one connection to each, made again when it is lost."""

import asyncio
import json
import os
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from mindspeed_rl_port.agents.tools.caller import described, without_secrets
from mindspeed_rl_port.agents.tools.tool import OutageError, Tool, ToolError
from mindspeed_rl_port.errors import Note, UserError

if TYPE_CHECKING:
    from mcp import Client

ANSWER_SECONDS = 120.0  # for a server to start, which may mean a download, or to show that it still answers
_LOG_TAIL_BYTES = 400
# The client gives a server a process group of its own, but does not tell us its id. So a watcher joins that
# group, and kills it when the pipe $0 closes, as it does however this process ends.
_WATCHED = '( (trap "" INT TERM HUP; read -r _ <"$0"; kill -9 -$$) >/dev/null 2>&1 & ); exec "$@"'
_Transport = Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp", "sse"]


class _Entry(BaseModel, extra="allow", coerce_numbers_to_str=True):
    """One value of `mcpServers`."""

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    type: _Transport | None = Field(None, validation_alias=AliasChoices("type", "transport"))
    disabled: bool = False


def mcp_tools(servers: Mapping[str, Any], cleanup: ExitStack, note: Note) -> list[Tool]:
    """Connects to each server of an `mcpServers` mapping, until `cleanup` closes."""
    if not find_spec("mcp"):
        raise UserError("MCP servers need the package mcp. Run: pip install 'mindspeed_rl_port[mcp]'")
    from anyio.from_thread import start_blocking_portal

    portal = cleanup.enter_context(start_blocking_portal())  # a loop that no user's code can block
    loop = portal.call(asyncio.get_running_loop)

    async def call(server: _Server, tool: str, arguments: dict[str, Any]) -> str:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(server.call(tool, arguments), loop))

    tools = []
    for name, written in servers.items():
        if (entry := _read_entry(name, written, note)).disabled:
            continue
        server = _Server(name, entry, note)
        cleanup.callback(portal.call, server.close)
        try:
            schemas = portal.call(server.schemas)
        except OutageError as error:
            fields = "url, type and headers" if entry.url else "command, args and env"
            raise UserError(f"Cannot list the tools of {error} Check its {fields}.") from None
        if not schemas:
            raise UserError(f"The MCP server '{name}' has no tools. Remove it from mcpServers.")
        for schema in schemas:
            tool = schema["name"]
            tools.append(Tool(tool, {"type": "function", "function": schema}, partial(call, server, tool)))
    return tools


def _read_entry(name: str, written: Any, note: Note) -> _Entry:
    place = f"mcpServers.{name}"

    def expanded(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: expanded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(expanded, value))
        return (
            re.sub(r"\$\{(\w+)\}", lambda found: os.environ[found[1]], value)
            if isinstance(value, str)
            else value
        )

    try:
        entry = _Entry.model_validate(expanded(written))
    except KeyError as error:
        raise UserError(f"{place} uses the environment variable {error}, which is not set.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, (place, *problem['loc'])))}: {problem['msg']}.") from None
    if bool(entry.command) == bool(entry.url) or (entry.type and (entry.type == "stdio") == bool(entry.url)):
        raise UserError(f"{place} needs either a `command` (type stdio) or a `url` (type http or sse).")
    unread = {"args", "env", "cwd"} if entry.url else {"headers"}
    if unread := (unread & entry.model_fields_set) | set(entry.model_extra or ()):
        note(f"{place}: ignoring {', '.join(sorted(unread))}.")
    return entry


class _Server:
    """Its methods run on the servers' loop."""

    def __init__(self, name: str, entry: _Entry, note: Note) -> None:
        self._name, self._entry, self._note = f"the MCP server '{name}'", entry, note
        self._connections: list[_Connection] = []  # the last is in use, and the others are closing
        self._left_out: set[str] = set()

    async def schemas(self) -> list[dict[str, Any]]:
        connection = self._connection()
        try:
            await connection.client()
        except Exception as error:
            raise self._outage(error, connection) from None
        return [
            {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            for tool in connection.tools
        ]

    async def call(self, tool: str, arguments: dict[str, Any]) -> str:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
        from mcp.types import INVALID_PARAMS

        json.dumps(arguments, ensure_ascii=False).encode()  # half a surrogate pair would break the connection
        connection = self._connection()
        try:
            result = await (await connection.client()).call_tool(tool, arguments)
        except asyncio.CancelledError:
            connection.doubt()
            raise
        except Exception as error:
            if isinstance(error, MCPError) and error.code == INVALID_PARAMS and not connection.is_over:
                raise ToolError(f"Error: {error}") from None
            if isinstance(error, ConnectionClosedError | SessionNotFoundError):
                connection.end()
            raise self._outage(error, connection) from None
        text = "\n".join(self._text_of(tool, block) for block in result.content)
        if not result.content and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text)
        return text

    async def close(self) -> None:
        for connection in self._connections:
            connection.end()
        await asyncio.gather(*(connection.task for connection in self._connections), return_exceptions=True)

    def _connection(self) -> "_Connection":
        if not self._connections or self._connections[-1].is_over:
            self._connections = [old for old in self._connections if not old.task.done()]
            self._connections.append(_Connection(self._entry))
        return self._connections[-1]

    def _outage(self, error: BaseException, connection: "_Connection") -> OutageError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        log = connection.log_tail()
        cause = f"{described(error).rstrip('.')}." + (f" It last wrote: {log!r}." if log else "")
        return OutageError(f"{self._name}: {without_secrets(cause, str(self._entry))}")

    def _text_of(self, tool: str, block: Any) -> str:
        if (text := getattr(getattr(block, "resource", block), "text", None)) is not None:
            return text
        if block.type == "resource_link":
            return str(block.uri)
        if tool not in self._left_out:
            self._left_out.add(tool)
            self._note(
                f"The tool '{tool}' returns {block.type} content, which is left out: the model reads text."
            )
        return f"[{block.type} left out]"


class _Connection:
    """One task holds the client open, since the task that enters it must also leave it."""

    def __init__(self, entry: _Entry) -> None:
        self._entry = entry
        self.is_over = False
        self.tools: list[Any] = []
        self._log = tempfile.TemporaryFile("a")  # noqa: SIM115 (errors quote it after the server has gone)
        self._opened: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._doubted = asyncio.Event()
        self.task = asyncio.create_task(self._hold())

    def __del__(self) -> None:
        self._log.close()

    async def client(self) -> "Client":
        return await asyncio.shield(self._opened)

    def doubt(self) -> None:
        """A call was given up. If the whole server hangs, every later one would be too."""
        self._doubted.set()

    def end(self) -> None:
        if not self.is_over:
            self.is_over = True
            self.task.cancel()

    def log_tail(self) -> str:
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_TAIL_BYTES)
        return os.pread(self._log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace").strip()

    async def _hold(self) -> None:
        from mcp import Client

        try:
            async with (
                asyncio.timeout(ANSWER_SECONDS) as deadline,
                self._transport() as transport,
                Client(transport, validate_tool_results=False) as client,
            ):
                try:
                    self.tools = await _all_tools(client)
                    self._opened.set_result(client)
                    while True:
                        deadline.reschedule(None)
                        await self._doubted.wait()
                        self._doubted.clear()
                        deadline.reschedule(asyncio.get_running_loop().time() + ANSWER_SECONDS)
                        await _all_tools(client)
                finally:
                    self.is_over = True  # before closing, which can take seconds
        except Exception as error:
            if not self._opened.done():
                self._opened.set_exception(error)
        finally:
            self.is_over = True
            self._opened.cancel()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        from httpx2 import AsyncClient, Limits
        from mcp.client.sse import sse_client
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        entry = self._entry
        if entry.url and entry.type == "sse":
            yield sse_client(entry.url, entry.headers)
        elif entry.url:
            # The loop limits each call's time, and how many there are.
            async with AsyncClient(headers=entry.headers, timeout=None, limits=Limits()) as http:
                yield streamable_http_client(entry.url, http_client=http)
        else:
            watched, held = os.pipe()
            args = ["-c", _WATCHED, f"/proc/{os.getpid()}/fd/{watched}", str(entry.command), *entry.args]
            with open(watched), open(held, "w"):
                yield stdio_client(
                    StdioServerParameters(command="/bin/sh", args=args, env=entry.env, cwd=entry.cwd),
                    self._log,
                )


async def _all_tools(client: "Client") -> list[Any]:
    pages = [await client.list_tools(cache_mode="refresh")]
    while cursor := pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=cursor))
    return [tool for page in pages for tool in page.tools]
