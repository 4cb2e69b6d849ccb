"""Plain functions as tools. A function's signature and docstring give its schema."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from transformers.utils import get_json_schema

from mindspeed_rl_port.agents.tools.results import as_text
from mindspeed_rl_port.agents.tools.tool import Tool, ToolError
from mindspeed_rl_port.errors import UserError

Call = Callable[..., Awaitable[Any]]  # runs a user's function, with its arguments, off the controller's loop

_LENIENT = ConfigDict(coerce_numbers_to_str=True)  # models often leave the quotes off an order's number
_EXAMPLE = '''Write a tool like this:
    def add(a: int, b: int) -> int:
        """Adds two numbers.

        Args:
            a: The first number.
            b: The second number.
        """'''


class Signature:
    """What the model is told about a function, and the check of the arguments that it sends."""

    def __init__(self, function: Callable[..., Any], place: str) -> None:
        try:
            _check_kind(function)
            self.schema = get_json_schema(function)
            self._parameters = inspect.signature(function).parameters
            hints = get_type_hints(function)
            self._types = {name: TypeAdapter(hints[name], config=_LENIENT) for name in self._parameters}
        except Exception as error:  # evaluating a type hint can raise anything
            raise UserError(f"{place} cannot be a tool: {str(error).rstrip('.!')}. {_EXAMPLE}") from None

    def tool(self, function: Callable[..., Any], call: Call) -> Tool:
        """`function` has this signature. For a method, it is bound to one episode's object."""

        async def call_with(arguments: dict[str, Any]) -> str:
            return as_text(await call(function, **self._checked(arguments)))

        return Tool(self.schema["function"]["name"], self.schema, call_with)

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """In the types that the hints name. Otherwise add("1", "2") would quietly answer 12."""
        required = [name for name, p in self._parameters.items() if p.default is p.empty]
        problems = [f"'{name}' is missing" for name in required if name not in arguments]
        checked: dict[str, Any] = {}
        for name, value in arguments.items():
            if name not in self._types:
                problems.append(f"there is no argument '{name}'")
            elif value is None and self._parameters[name].default is None:
                checked[name] = None
            else:
                try:
                    checked[name] = self._types[name].validate_python(value)
                except ValidationError as error:
                    problems.append(f"'{name}': {error.errors()[0]['msg']}")
        if problems:
            expected = ", ".join(self._parameters) or "none"
            raise ToolError(f"Error: wrong arguments: {'; '.join(problems)}. The arguments are: {expected}.")
        return checked


def _check_kind(function: Callable[..., Any]) -> None:
    if inspect.isclass(function):
        raise UserError("it is a class. A class whose methods are tools belongs in rl_config.environment")
    if not getattr(function, "__name__", "").isidentifier():
        raise UserError("it has no name of its own, as a lambda, a partial or an object has none")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UserError("it yields, and a tool returns one result")
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(f"the model passes each argument by name, which `{parameter}` does not allow")
        if isinstance(parameter.default, FieldInfo):
            raise UserError(f"`{parameter.name}` would get pydantic's Field itself as its default value")
