"""Users' tools that were written for MindSpeed-RL or verl: subclasses of `BaseTool`, and marked functions."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any

from mindspeed_rl_port.agents.failures import EpisodeError
from mindspeed_rl_port.agents.tools.caller import described
from mindspeed_rl_port.agents.tools.functions import Signature
from mindspeed_rl_port.agents.tools.results import as_text
from mindspeed_rl_port.agents.tools.stand_ins import MarkedFunction
from mindspeed_rl_port.agents.tools.tool import Tool, episode_row
from mindspeed_rl_port.agents.user_calls import UserCalls
from mindspeed_rl_port.compat.tool_types import OpenAIFunctionToolSchema, ToolResponse
from mindspeed_rl_port.config.files import reading
from mindspeed_rl_port.config.tool_file import ClassEntry
from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.data.tool_calls import structured
from mindspeed_rl_port.errors import Note, UserError


def class_tool(entry: ClassEntry, user_calls: UserCalls, note: Note) -> Tool:
    """One object serves the run. Each call is its own `create`, `execute` and `release`."""
    kind = load_function(entry.spec)
    is_async = inspect.iscoroutinefunction(inspect.unwrap(_checked_execute(kind, entry.spec, note)))
    given = entry.schema and OpenAIFunctionToolSchema.model_validate(entry.schema)

    def build() -> tuple[Any, dict[str, Any]]:
        instance = kind(config=entry.config, tool_schema=given)
        is_as_given = given and instance.tool_schema == OpenAIFunctionToolSchema.model_validate(entry.schema)
        return instance, _as_mapping(entry.schema if is_as_given else instance.tool_schema)

    async def build_on_its_loop() -> tuple[Any, dict[str, Any]]:
        return build()

    try:
        instance, schema = user_calls.run(build_on_its_loop if is_async else build)
    except Exception as error:
        raise UserError(f"Cannot make the tool '{entry.spec}': {described(error)}") from error
    name, note_once = schema["function"]["name"], cache(note)

    def in_one_thread(arguments: dict[str, Any], create_kwargs: Any) -> Any:
        with _not_the_models_fault(name, "create"):
            instance_id = _id_in(instance.create(create_kwargs=create_kwargs))
        try:
            return instance.execute(instance_id, arguments)
        finally:
            with _not_the_models_fault(name, "release"):
                instance.release(instance_id)

    async def on_its_loop(arguments: dict[str, Any], create_kwargs: Any) -> Any:
        with _not_the_models_fault(name, "create"):
            instance_id = _id_in(await _settled(instance.create(create_kwargs=create_kwargs)))
        try:
            return await instance.execute(instance_id, arguments)
        finally:
            with _not_the_models_fault(name, "release"):
                await asyncio.shield(_settled(instance.release(instance_id)))

    async def call(arguments: dict[str, Any]) -> str:
        create_kwargs = _create_kwargs(name, note_once)
        result = await user_calls.call(on_its_loop if is_async else in_one_thread, arguments, create_kwargs)
        return _text_of(result, name, note_once)

    return Tool(name, schema, call)


def function_tool(marked: MarkedFunction, user_calls: UserCalls, note: Note) -> Tool:
    function, name, note_once = marked.function, marked.name, cache(note)

    async def run(function: Callable[..., Any], /, **arguments: Any) -> str:
        return _text_of(await user_calls.call(function, **arguments), name, note_once)

    if marked.schema:
        with reading(f"the schema of the tool '{name}'"):
            schema = _as_mapping(marked.schema)
        return Tool(schema["function"]["name"], schema, lambda arguments: run(function, **arguments))
    tool = Signature(function, f"rl_config.tool_config_path: '{name}'").tool(function, run)
    return replace(
        tool, name=name, schema=tool.schema | {"function": tool.schema["function"] | {"name": name}}
    )


def _checked_execute(kind: Any, spec: str, note: Note) -> Any:
    methods = [getattr(kind, name, None) for name in ("create", "execute", "release")]
    if not inspect.isclass(kind) or not all(map(callable, methods)):
        raise UserError(f"'{spec}' should be a subclass of BaseTool that has a method `execute`.")
    create, execute, release = (inspect.unwrap(method) for method in methods if method)
    if not inspect.iscoroutinefunction(execute) and any(map(inspect.iscoroutinefunction, (create, release))):
        raise UserError(f"'{spec}' has an async `create` or `release`, so make `execute` async too.")
    try:
        inspect.signature(execute).bind("self", "instance_id", "parameters")
    except TypeError as error:
        raise UserError(
            f"'{spec}': write execute(self, instance_id, parameters, **kwargs) ({error})."
        ) from None
    if "agent_data" in (*execute.__code__.co_varnames, *execute.__code__.co_consts):
        note(f"'{spec}' is not given verl's agent_data. For an episode's state, use rl_config.environment.")
    if hasattr(kind, "calc_reward"):
        note(f"'{spec}': calc_reward is never called, as in MindSpeed-RL and verl.")
    return execute


def _as_mapping(schema: Any) -> dict[str, Any]:
    """A mapping stays as it is, since the order of its keys is part of the prompt."""
    written = schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)
    OpenAIFunctionToolSchema.model_validate(written)
    return written


@contextmanager
def _not_the_models_fault(name: str, method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise EpisodeError(f"the tool '{name}' failed in `{method}`: {described(error)}") from error


async def _settled(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _id_in(created: Any) -> Any:
    """verl's `create` also returns a response, which nothing reads there either."""
    return created[0] if isinstance(created, tuple) else created


def _create_kwargs(name: str, note: Note) -> dict[str, Any]:
    """From the row's `extra_info.tools_kwargs.NAME.create_kwargs`."""
    extra_info = _part(episode_row.get({}), "extra_info")
    kwargs = _part(_part(extra_info, "tools_kwargs"), name)
    if extra_info.get("tool_selection"):
        note("A row's extra_info.tool_selection has no effect: every episode is offered all tools.")
    for key in kwargs:
        if key != "create_kwargs" and any(_part(kwargs, key).values()):
            note(f"A row's tools_kwargs.{name}.{key} has no effect. Only create_kwargs is passed on.")
    return _part(kwargs, "create_kwargs")


def _part(holder: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Parquet gives a row the keys of all the others, as nulls, and a CSV file holds objects as JSON text."""
    part = structured(holder.get(key))
    return {k: deepcopy(v) for k, v in part.items() if v is not None} if isinstance(part, dict) else {}


def _text_of(result: Any, name: str, note: Note) -> str:
    """A result is a response, or a tuple of that, a step reward and metrics."""
    response, *others = result if isinstance(result, tuple) and result else [result]
    if others and others[0]:
        note(f"The tool '{name}' returns a step reward, which is not used. Only verifiers give rewards.")
    if not isinstance(response, ToolResponse):
        return as_text(response)
    if response.image or response.video:
        raise EpisodeError(f"the tool '{name}' returned an image or a video, and the model reads only text")
    return response.text or ""
