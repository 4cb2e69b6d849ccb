"""Tool calls and tool schemas as data sets write them, brought into the form that chat templates take."""

import json
from contextlib import suppress
from typing import Any

from mindspeed_rl_port.data.cells import parsed
from mindspeed_rl_port.errors import UserError

Call = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": ...}}


def structured(value: Any) -> Any:
    """Text that holds a list or an object becomes that. Anything else stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    return found if isinstance(found := parsed(value), list | dict) else value


def prompt_json(value: Any) -> str:
    """A schema or a call's arguments, as templates write them for the model."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _items(value: Any) -> list[Any]:
    return list(map(structured, items if isinstance(items := structured(value), list) else [items]))


def without_nulls(value: Any) -> Any:
    """Parquet gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def calls_in(value: Any) -> list[Call] | None:
    """One call or a list, each with or without its `function` wrapper. None if it is anything else."""
    calls = []
    for call in _items(value):
        if isinstance(call, dict) and call.get("name") and not call.get("function"):
            identifier = {"id": call["id"]} if call.get("id") else {}
            names = ("arguments", "parameters", "args", "input")
            arguments: Any = next((call[name] for name in names if call.get(name) is not None), {})
            call = {**identifier, "function": {"name": call["name"], "arguments": arguments}}
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return None
        if function.get("arguments") in (None, ""):
            function = {**function, "arguments": {}}
        calls.append({**call, "type": call.get("type") or "function", "function": function})
    return calls


def read_calls(value: Any) -> list[Call]:
    if (calls := calls_in(value)) is None:
        raise UserError(f"each of tool_calls needs a function with a name, but they are {value!r:.80}.")
    return calls


def schemas_in(value: Any) -> list[dict[str, Any]] | None:
    """One schema or a list. None if it is anything else, such as the tools' names alone."""
    schemas = _items(value)
    if not all(isinstance(schema, dict) for schema in schemas):
        return None
    return [_whole_schema(schema) for schema in schemas if schema]


def with_arguments(call: Call, takes_text: bool, takes_objects: bool) -> Call:
    """The call with its arguments in a form that the template takes. One that is so already stays."""
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str) and not takes_text:
        with suppress(ValueError, RecursionError):  # text that is no JSON, such as a program, stays text
            arguments = json.loads(arguments.strip() or "{}")
        arguments = structured(arguments)
    elif not isinstance(arguments, str) and takes_text and not takes_objects:
        arguments = prompt_json(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _whole_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Tables often hold the parameters as text. An export from one lists other tools' parameters as null."""
    if isinstance(schema.get("function"), dict):
        return {**schema, "function": _whole_schema(schema["function"])}
    if not isinstance(parameters := structured(schema.get("parameters")), dict):
        return schema
    if isinstance(properties := parameters.get("properties"), dict) and None in properties.values():
        parameters = without_nulls(parameters)
    return {**schema, "parameters": parameters}
