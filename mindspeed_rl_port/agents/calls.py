"""Finds the tool calls in a reply, in each of the ways in which the supported models write them.

transformers' `parse_response` gives up on the whole reply at one broken call, and knows only Qwen's way.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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
    {OPEN, CLOSE, _PYTHON_TAG, BEGIN_ALL, _BEGIN, _SEPARATOR, _END, _END_ALL}
    | {f"<{slash}{name}>" for name in ("tool_call", "arg_key", "arg_value") for slash in ("", "/")}
)


_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # which Qwen3.5's template writes
_JSON_TYPES: dict[type, tuple[str, ...]] = {  # quotes around a string are a part of it
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    type(None): ("null",),
    list: ("array",),
    dict: ("object",),
    str: (),
}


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
    is_untyped: bool = False  # every argument is written as text, and only its schema says what it is

    def parse(self, reply: str, schemas: Sequence[Mapping[str, Any]] = ()) -> Parsed:
        functions, malformed = [], []

        def take(found: re.Match[str]) -> str:
            if found["body"] is None:  # reasoning
                return found[0]
            try:
                if found["end"] != self.closing:
                    raise _MalformedError(f"The call does not end with {self.closing}.")
                function = self.read(found["body"])
                functions.append(_typed(function, schemas) if self.is_untyped else function)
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


def _tagged_call(body: str) -> Function:
    """The template puts a line end on each side of a value. Any others belong to the value."""
    if not (call := re.fullmatch(r"(?s)\s*<function=([^>\n]+)>(.*)</function>\s*", body)):
        raise _MalformedError("The call must be one block from <function=NAME> to </function>.")
    parameter = r"(?s)<parameter=([^>\n]+)>\n?((?:(?!\n<parameter=).)*?)\n?</parameter>"
    if re.sub(parameter, "", call[2]).strip():
        raise _MalformedError("Each argument must be a block from <parameter=NAME> to </parameter>.")
    arguments = {name.strip(): value for name, value in re.findall(parameter, call[2])}
    return {"name": call[1].strip(), "arguments": arguments}


def _glm_call(body: str) -> Function:
    if not (call := re.fullmatch(r"(?s)\s*([^\s<{]+)(.*)", body)):
        raise _MalformedError("The call must begin with the function's name.")
    argument = r"(?s)<arg_key>([^<]+)</arg_key>\s*<arg_value>((?:(?!<arg_key>).)*?)</arg_value>"
    if re.sub(argument, "", call[2]).strip():
        raise _MalformedError("Each argument must be <arg_key>NAME</arg_key><arg_value>VALUE</arg_value>.")
    arguments = {name.strip(): value for name, value in re.findall(argument, call[2])}
    return {"name": call[1], "arguments": arguments}


def _typed(function: Function, schemas: Sequence[Mapping[str, Any]]) -> Function:
    tools = (schema.get("function", schema) for schema in schemas)
    parameters = next(
        (tool.get("parameters") for tool in tools if tool.get("name") == function["name"]), None
    )
    properties = _member(parameters, "properties")
    arguments = function["arguments"].items()
    return function | {
        "arguments": {name: _cast(text, _member(properties, name)) for name, text in arguments}
    }


def _member(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None


def _types(schema: Any) -> list[Any]:
    named, options = _member(schema, "type"), _member(schema, "anyOf") or _member(schema, "oneOf")
    own = named if isinstance(named, list) else [named] * bool(named)
    own = own + ["null"] * bool(_member(schema, "nullable") and own)
    return own + [
        kind for option in (options if isinstance(options, list) else ()) for kind in _types(option)
    ]


def _cast(text: str, schema: Any) -> Any:
    """Text that is not of its type stays text, so that the tool can say what is wrong with it."""
    with suppress(_MalformedError):
        spelled = _PYTHON_WORDS.get(text.strip(), text)
        wrapped = _object(f'{{"value": {spelled}}}', "The value")
        types, value = _types(schema), wrapped["value"]
        fits = "string" not in types or any(kind in types for kind in _JSON_TYPES[type(value)])
        if schema is not None and len(wrapped) == 1 and fits:
            return value
    return text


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
# Qwen3.5's and Qwen3-Coder's.
TAGGED = Syntax(r"\n?" + HERMES.pattern, _tagged_call, HERMES.closing, is_untyped=True)
GLM = Syntax(HERMES.pattern, _glm_call, HERMES.closing, is_untyped=True)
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
SYNTAXES = (HERMES, TAGGED, GLM, DEEPSEEK, _LLAMA)
