"""Reads `rl_config.tool_config_path`: a tool file of MindSpeed-RL or verl, or a list of MCP servers.

Nothing is imported or started here, so that `msrl check` can read the file too.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt, model_validator

from mindspeed_rl_port.compat.tool_types import OpenAIFunctionToolSchema
from mindspeed_rl_port.config.files import interpolate, read_settings, reading
from mindspeed_rl_port.config.service_tools import SERVICE_TOOLS, Seconds, ServiceSettings
from mindspeed_rl_port.config.user_code import code_of
from mindspeed_rl_port.config.yaml_text import map_texts
from mindspeed_rl_port.errors import UserError

# These say where a service is and how hard it is driven, so a resumed run may change them.
_NEUTRAL_KEYS = ("type", "rate_limit", "num_workers", "enable_global_rate_limit", "timeout")
_NEUTRAL_ENDINGS = ("url", "key", "token")
_VARIABLE = re.compile(r"(?<!\\)\$\{\w+\}")


class ServiceEntry(NamedTuple):
    settings: ServiceSettings
    schema: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.schema['function']['name']}, {self.settings.calls_at_once} calls at once"


class ClassEntry(NamedTuple):
    spec: str  # `module:name` or `file.py:name`
    config: dict[str, Any]
    schema: dict[str, Any] | None

    def __str__(self) -> str:
        return f"the class {self.spec}"


class McpEntry(NamedTuple):
    servers: dict[str, dict[str, Any]]
    selected: list[str] | None = None
    limit: int | None = None
    timeout: float | None = None

    def __str__(self) -> str:
        return f"MCP servers {', '.join(self.servers)}"


class FunctionsEntry(NamedTuple):
    """A Python file whose functions carry verl's `@function_tool`."""

    file: Path

    def __str__(self) -> str:
        return "its marked functions"


Entry = ServiceEntry | ClassEntry | McpEntry | FunctionsEntry


class ToolFile(NamedTuple):
    folder: Path
    entries: list[Entry]
    notices: list[str]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Mcp(_Strict):
    mcp_servers_config_path: str
    tool_selected_list: list[str] | None = None


class _McpSettings(_Strict):
    type: Literal["mcp"]
    rate_limit: PositiveInt | None = None
    timeout: Seconds | None = None


class _Listed(_Strict):
    class_name: str
    config: dict[str, Any] | None = None
    tool_schema: dict[str, Any] | None = None  # the prompt gets it as it is written
    mcp: _Mcp | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_mapping(cls, entry: Any) -> Any:
        if not isinstance(entry, dict):
            raise ValueError("an entry needs class_name. Plain functions go in rl_config.tools")
        return entry


class _Servers(BaseModel):
    mcpServers: dict[str, dict[str, Any]] = {}


class _File(_Servers):
    tools: list[_Listed] = []


def read_tool_file(path: str | Path) -> ToolFile:
    file = _existing(path, "rl_config.tool_config_path")
    if file.suffix == ".py":
        return ToolFile(file.parent, [FunctionsEntry(file)], [])
    with reading(file):
        content = _resolved(file)
        parsed = _File.model_validate(content)
    if not parsed.tools and not parsed.mcpServers:
        raise UserError(f"{file} has no tools. List them under `tools`, or MCP servers under `mcpServers`.")
    notices = [f"{file}: {key} is no setting." for key in content if key not in _File.model_fields]
    entries: list[Entry] = [McpEntry(parsed.mcpServers)] if parsed.mcpServers else []
    for index, listed in enumerate(parsed.tools):
        place, found = f"{file}, tools.{index}", list[str]()
        entries.append(_entry(listed, place, found))
        notices += [f"{place}: {notice}" for notice in found]
    return ToolFile(file.parent, entries, notices)


def _existing(path: str | Path, place: str) -> Path:
    if not (file := Path(path).expanduser()).is_file():
        raise UserError(f"{place}: there is no file {file}. A relative path starts at the current folder.")
    return file


def _resolved(file: Path) -> dict[str, Any]:
    """`${NAME}` in an MCP server's entry is a variable, which its client expands."""
    content = read_settings(file)
    if "mcpServers" in content:
        content["mcpServers"] = map_texts(
            content["mcpServers"], lambda _, text: _VARIABLE.sub(r"\\\g<0>", text)
        )
    with reading(file, "An environment variable is written ${oc.env:NAME}, or ${oc.env:NAME,default}."):
        return dict(interpolate(content))


def _entry(listed: _Listed, place: str, notices: list[str]) -> Entry:
    name, config = listed.class_name, listed.config or {}
    if listed.mcp or config.get("type") == "mcp":
        return _mcp_entry(listed, place, notices)
    if listed.tool_schema is not None:
        with reading(f"{place}.tool_schema"):
            OpenAIFunctionToolSchema.model_validate(listed.tool_schema)
    if name not in SERVICE_TOOLS:
        if "." not in name and ":" not in name:
            raise UserError(f"{place}: write class_name as module.Class or file.py:Class, not '{name}'.")
        return ClassEntry(name if ":" in name else ":".join(name.rsplit(".", 1)), config, listed.tool_schema)
    with reading(f"{place}.config"):
        settings = SERVICE_TOOLS[name].model_validate(config)
    schema = listed.tool_schema or settings.usual_schema
    (argument,) = settings.usual_schema["function"]["parameters"]["required"]
    offered = schema["function"].get("parameters", {}).get("properties", {})
    if argument not in offered:
        raise UserError(f"{place}: this tool reads the argument `{argument}`. Add it to tool_schema.")
    if others := [key for key in offered if key != argument]:
        notices.append(f"the model cannot set {', '.join(others)}. Only `{argument}` is read.")
    if not name.startswith("mindspeed_rl."):
        notices.append(f"the built-in tool runs in place of {name}.")
    return ServiceEntry(settings, schema)


def _mcp_entry(listed: _Listed, place: str, notices: list[str]) -> McpEntry:
    """verl's form, in which another file lists the servers."""
    if not listed.mcp:
        raise UserError(f"{place}: a tool of type mcp needs mcp.mcp_servers_config_path.")
    with reading(f"{place}.config"):
        settings = _McpSettings.model_validate(listed.config or {"type": "mcp"})
    file = _existing(listed.mcp.mcp_servers_config_path, place)
    with reading(file):
        servers = _Servers.model_validate(_resolved(file)).mcpServers
    if not servers:
        raise UserError(f"{file} lists no servers under `mcpServers`.")
    for server in servers.values():
        if token := server.pop("auth_token", None):  # verl reaches such a server over SSE
            server.setdefault("type", "sse")
            server["headers"] = server.get("headers", {}) | {"Authorization": f"Bearer {token}"}
    notices.append(f"{listed.class_name} is not loaded. The model gets the server's text as it is.")
    if settings.rate_limit:
        notices.append("rate_limit counts the calls at once, and not the calls in a second.")
    return McpEntry(servers, listed.mcp.tool_selected_list, settings.rate_limit, settings.timeout)


def import_folders(tools: ToolFile) -> list[str]:
    """Where a class's module may lie, besides among the installed ones."""
    return [str(Path.cwd()), str(tools.folder.resolve())]


def tool_file_content(path: str | Path) -> Iterator[bytes]:
    """What resuming compares: the classes, their code, schemas and settings, and the MCP servers' names."""
    tools = read_tool_file(path)
    for entry in tools.entries:
        compared: Any
        match entry:
            case ServiceEntry(settings, schema):
                compared = [type(settings).__name__, _without_neutral(settings.model_dump()), schema]
            case ClassEntry(spec, config, schema):
                compared = [spec.rpartition(":")[2], _without_neutral(config), schema]
                yield _class_code(spec, [*sys.path, *import_folders(tools)])
            case McpEntry(servers, selected):
                compared = [list(servers), selected]
            case FunctionsEntry(file):
                compared = None
                yield _class_code(f"{file}:", [])
        yield json.dumps(compared).encode()


def _without_neutral(config: dict[str, Any]) -> list[tuple[str, Any]]:
    names = [key for key in sorted(config) if key not in _NEUTRAL_KEYS]
    return [(key, config[key]) for key in names if key.lower().rpartition("_")[2] not in _NEUTRAL_ENDINGS]


def _class_code(spec: str, folders: list[str]) -> bytes:
    """Looks for the file itself, since importlib would import its packages, and they may need verl."""
    source = spec.rpartition(":")[0]
    stems = [Path(folder, *source.split(".")) for folder in folders]
    files = [file for stem in stems for file in (stem / "__init__.py", stem.parent / f"{stem.name}.py")]
    file = source if source.endswith(".py") else next(filter(Path.is_file, files), None)
    try:
        return code_of(f"{file}:") if file else b""
    except SyntaxError:  # loading the class reports it
        return b""
