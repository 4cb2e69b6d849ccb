"""The tool that runs a model's code in a service with SandboxFusion's `/run_code`."""

import ast
import re
import textwrap
import warnings
from contextlib import ExitStack
from math import inf
from typing import Any

from pydantic import BaseModel

from mindspeed_rl_port.agents.tools.service import Service
from mindspeed_rl_port.agents.tools.tool import OutageError, Tool, ToolError
from mindspeed_rl_port.config.service_tools import ReToolSettings, SandboxSettings

_ATTEMPTS = 3
_SPARE_SECONDS = 10  # beyond compiling and running
_FENCED = re.compile(r"(?s)```python\d*\b(.*?)```")


class _Step(BaseModel):
    status: str
    return_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None


class _Reply(BaseModel):
    status: str = ""
    message: str | None = None
    compile_result: _Step | None = None
    run_result: _Step | None = None


def sandbox_tool(settings: SandboxSettings, schema: dict[str, Any], cleanup: ExitStack) -> Tool:
    seconds = settings.default_timeout
    wait = 2 * seconds + _SPARE_SECONDS
    service = Service(settings.sandbox_fusion_url, wait, _ATTEMPTS, cleanup)
    request = {
        "language": settings.default_language,
        "compile_timeout": seconds,
        "run_timeout": seconds,
        "memory_limit_MB": settings.memory_limit_mb,
        "stdin": None,
        "files": {},
        "fetch_files": [],
    }

    async def call(arguments: dict[str, Any]) -> str:
        if not isinstance(code := arguments.get("code"), str):
            raise ToolError("Error: `code` must be a string.")
        if isinstance(settings, ReToolSettings):
            code = _printing_last_value(_unfenced(code))
        reply = await service.post(request | {"code": code}, _Reply)
        step = reply.run_result or reply.compile_result  # code that does not compile is not run
        if reply.status == "SandboxError" or not step or step.status not in ("Finished", "TimeLimitExceeded"):
            raise OutageError(f"{service.name} could not run the code: {reply.message or reply.status:.200}")
        output = (step.stdout or "") + (step.stderr or "")
        if step.status == "TimeLimitExceeded":
            raise ToolError(f"{output}\nError: the code was stopped after {seconds:g} seconds.".lstrip("\n"))
        if step.return_code:
            raise ToolError(output or f"Error: the code exited with status {step.return_code}.")
        return output

    return Tool(schema["function"]["name"], schema, call, settings.calls_at_once, timeout=inf)


def _statements(code: str) -> list[ast.stmt]:
    """Empty for text that is no Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two mean deep nesting
        return []


def _unfenced(code: str) -> str:
    """A program may itself have a fence in one of its strings."""
    block = _FENCED.search(code)
    return textwrap.dedent(block[1]).strip() if block and not _statements(code) else code


def _printing_last_value(code: str) -> str:
    """Prints a closing expression, as a notebook does. Any other code goes to the sandbox as it is."""
    *_, last = None, *_statements(code)
    if not isinstance(last, ast.Expr) or (
        isinstance(last.value, ast.Call) and getattr(last.value.func, "id", "") == "print"
    ):
        return code
    lines = code.encode().splitlines(keepends=True)  # ast counts columns in bytes
    head = b"".join(lines[: last.lineno - 1]) + lines[last.lineno - 1][: last.col_offset]
    return f"{head.decode()}print({ast.get_source_segment(code, last)})"
