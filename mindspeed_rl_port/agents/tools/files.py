"""Makes the tools that a tool file lists."""

import runpy
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mindspeed_rl_port.agents.tools.caller import described
from mindspeed_rl_port.agents.tools.classes import class_tool, function_tool
from mindspeed_rl_port.agents.tools.mcp import mcp_tools
from mindspeed_rl_port.agents.tools.sandbox import sandbox_tool
from mindspeed_rl_port.agents.tools.search import search_tool
from mindspeed_rl_port.agents.tools.stand_ins import explaining_imports, stand_in_modules
from mindspeed_rl_port.agents.tools.tool import Tool
from mindspeed_rl_port.agents.user_calls import UserCalls
from mindspeed_rl_port.config.service_tools import SandboxSettings, SearchSettings
from mindspeed_rl_port.config.tool_file import (
    ClassEntry,
    FunctionsEntry,
    McpEntry,
    ServiceEntry,
    import_folders,
    read_tool_file,
)
from mindspeed_rl_port.errors import Note, UserError


@explaining_imports()
def tools_in_file(path: str, user_calls: UserCalls, cleanup: ExitStack, note: Note) -> list[Tool]:
    file, tools = read_tool_file(path), []
    for notice in file.notices:
        note(notice)
    if any(isinstance(entry, ClassEntry | FunctionsEntry) for entry in file.entries):
        # For the whole run, since a method may import when it is called.
        marked = cleanup.enter_context(stand_in_modules(import_folders(file)))
    for entry in file.entries:
        match entry:
            case ServiceEntry(SandboxSettings() as settings, schema):
                tools.append(sandbox_tool(settings, schema, cleanup))
            case ServiceEntry(SearchSettings() as settings, schema):
                tools.append(search_tool(settings, schema, cleanup))
            case ClassEntry():
                tools.append(class_tool(entry, user_calls, note))
            case McpEntry():
                tools += _selected(mcp_tools(entry.servers, cleanup, note), entry, path)
            case FunctionsEntry(source):
                _run(source)
                tools += [function_tool(function, user_calls, note) for function in marked]
    if not tools:
        raise UserError(f"{path} gives no tool. In a Python file, mark each with verl's @function_tool.")
    return tools


def _run(source: Path) -> None:
    try:
        runpy.run_path(str(source))
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot load {source}: importing it raised {described(error)}") from error


def _selected(tools: list[Tool], entry: McpEntry, path: str) -> list[Tool]:
    names = [tool.name for tool in tools]
    if missing := [name for name in entry.selected or () if name not in names]:
        raise UserError(
            f"{path}: tool_selected_list has '{missing[0]}'. The servers have {', '.join(names)}."
        )
    chosen = [tool for tool in tools if tool.name in (entry.selected or names)]
    return [replace(tool, limit=entry.limit, timeout=entry.timeout) for tool in chosen]
