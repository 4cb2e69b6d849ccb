"""Finds the tool calls in a reply, in each of the ways in which the supported models write them.

transformers' `parse_response` gives up on the whole reply at one broken call, and knows only Qwen's way.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from mindspeed_rl_port.data.thinking import CLOSE, OPEN, begins_inside
from mindspeed_rl_port.data.tool_calls import prompt_json

Function = dict[str, Any]  # {"name": text, "arguments": an object}
MOST_DEPTH = 64  # of a call's arguments, which templates and logs go through by recursion

_THOUGHT = f"{OPEN}.*?(?:{CLOSE}|\\Z)"
BEGIN_ALL, _BEGIN, _SEPARATOR, _END, _END_ALL = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
_PYTHON_TAG = "<|python_tag|>"
# What the assistant itself may write. None of these ends its turn or begins another's.
REPLY_TAGS = frozenset(
    {OPEN, CLOSE, "<tool_call>", "</tool_call>", _PYTHON_TAG, BEGIN_ALL, _BEGIN, _SEPARATOR, _END, _END_ALL}
)


class _MalformedError(Exception):
    """Its text is for the model."""


@dataclass(frozen=True)
class Parsed:
    content: str  # all but the calls. A malformed one stays, so that the model sees what it wrote
    functions: list[Function]
    malformed: list[str]


@dataclass(frozen=True)
class Syntax:
    pattern: str  # of one call, and what the template puts around it. It has the groups `body` and `end`
    read: Callable[[str], Function]  # the body
    closing: str = ""
    write: Callable[[str, list[Function]], str] | None = None  # a reply, for a template that writes no calls

    def parse(self, reply: str) -> Parsed:
        functions, malformed = [], []

        def take(found: re.Match[str]) -> str:
            if found["body"] is None:  # reasoning
                return found[0]
            try:
                if found["end"] != self.closing:
                    raise _MalformedError(f"The call does not end with {self.closing}.")
                functions.append(self.read(found["body"]))
            except _MalformedError as error:
                malformed.append(str(error))
                return found[0]
            return ""

        start = reply.index(CLOSE) + len(CLOSE) if begins_inside(reply) else 0
        content = reply[:start] + re.sub(f"(?s){_THOUGHT}|{self.pattern}", take, reply[start:])
        return Parsed(content, functions, malformed)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def _finite(text: str) -> float:
    return number if abs(number := float(text)) != float("inf") else _refuse_constant(text[:20])


def _object(text: str, what: str) -> dict[str, Any]:
    try:  # Models often put real line ends into the text of a program.
        value = json.loads(text, strict=False, parse_constant=_refuse_constant, parse_float=_finite)
        _check(value, MOST_DEPTH)
    except RecursionError:
        raise _MalformedError(f"{what} must be nested less deeply.") from None
    except ValueError as error:
        raise _MalformedError(f"{what} must be valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise _MalformedError(f"{what} must be a JSON object.")
    return value


def _check(value: Any, levels: int) -> None:
    if not levels:
        raise RecursionError
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise ValueError("an escape gives half a character")
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check(item, levels - 1)


def _json_call(body: str) -> Function:
    call = _object(body, "The call")
    if not isinstance(name := call.get("name"), str) or not name:
        raise _MalformedError('The call must have a "name", as text.')
    arguments = call.get("arguments", call.get("parameters"))
    if arguments is None and call.keys() - {"name", "type", "arguments", "parameters"}:
        raise _MalformedError('The arguments must be in an object of their own, beside "name".')
    if isinstance(arguments, str):
        arguments = _object(arguments, "The arguments")
    if not isinstance(arguments, dict | None):
        raise _MalformedError("The arguments must be a JSON object.")
    return {"name": name, "arguments": arguments or {}}


def _deepseek_call(body: str) -> Function:
    """V3 and R1 put the arguments in a code block, and V3.1 has them bare."""
    fenced = re.fullmatch(f"(?s)function{_SEPARATOR}([^\n]+)\n```(?:json)?(.*)```\\s*", body)
    if not (found := fenced or re.fullmatch(f"(?s)([^\n]+?){_SEPARATOR}(.*)", body)):
        raise _MalformedError("The call must have the function's name, and then its arguments as JSON.")
    return {"name": found[1].strip(), "arguments": _object(found[2], "The arguments")}


def _hermes_text(content: str, functions: list[Function]) -> str:
    calls = [
        prompt_json({"name": function["name"], "arguments": function["arguments"]}) for function in functions
    ]
    return "\n".join([content] * bool(content) + [f"<tool_call>\n{call}\n</tool_call>" for call in calls])


def _deepseek_text(content: str, functions: list[Function]) -> str:
    calls = [
        f"function{_SEPARATOR}{f['name']}\n```json\n{prompt_json(f['arguments'])}\n```" for f in functions
    ]
    return content + BEGIN_ALL + "\n".join(_BEGIN + call + _END for call in calls) + _END_ALL


HERMES = Syntax(
    r"\n?<tool_call>(?P<body>.*?)(?P<end></tool_call>|(?=<tool_call>)|\Z)",
    _json_call,
    "</tool_call>",
    _hermes_text,
)
# A call is the whole reply. It has no tag, so an answer in JSON is told from it by its keys.
_LLAMA = Syntax(
    rf'\A\s*(?:{re.escape(_PYTHON_TAG)}|(?=\{{\s*"(?:name|type)")(?=.*"(?:parameters|arguments)"\s*:))'
    r"(?P<body>.*)(?P<end>)",
    _json_call,
)
DEEPSEEK = Syntax(
    f"(?:{BEGIN_ALL}|\n)?{_BEGIN}(?P<body>.*?)(?P<end>{_END}|(?={_BEGIN})|\\Z)(?:\\s*{_END_ALL})?",
    _deepseek_call,
    _END,
    _deepseek_text,
)
SYNTAXES = (HERMES, DEEPSEEK, _LLAMA)
