"""Lets a user's tool import `mindspeed_rl.tools.base_tool` or `verl.tools.base_tool` without either."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from typing import Any, NamedTuple

from mindspeed_rl_port.compat import tool_types
from mindspeed_rl_port.errors import UserError


class MarkedFunction(NamedTuple):
    """What verl's `@function_tool` was given."""

    function: Callable[..., Any]
    name: str
    schema: Any


def _names_by_module(marked: list[MarkedFunction]) -> dict[str, dict[str, Any]]:
    def function_tool(name: Any = None, *, schema: Any = None) -> Any:
        def mark(function: Callable[..., Any]) -> Callable[..., Any]:
            marked.append(
                MarkedFunction(function, name if isinstance(name, str) else function.__name__, schema)
            )
            return function

        return mark(name) if callable(name) else mark

    schemas = {name: item for name, item in vars(tool_types).items() if name.startswith("OpenAI")}
    with_response = schemas | {"ToolResponse": tool_types.ToolResponse}
    return {
        "mindspeed_rl.tools.base_tool": schemas | {"BaseTool": tool_types.SyncBaseTool},
        "mindspeed_rl.tools.utils.schemas": schemas,
        "mindspeed_rl.utils.loggers": {"Loggers": lambda name="root", *_, **__: logging.getLogger(name)},
        "verl.tools.base_tool": with_response | {"BaseTool": tool_types.AsyncBaseTool},
        "verl.tools.schemas": with_response,
        "verl.tools.function_tool": {"function_tool": function_tool},
        "verl.utils.rollout_trace": {"rollout_trace_op": lambda method: method},
    }


@contextmanager
def stand_in_modules(folders: list[str]) -> Iterator[list[MarkedFunction]]:
    """Gives the list that `@function_tool` adds to.

    Where a real package is at hand, as in a checkout that holds the user's tool, its other modules can
    still be imported. Its `__init__` files are not run, since they import the whole trainer.
    """
    marked: list[MarkedFunction] = []
    added = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    sys.path += added  # last, so that they shadow nothing
    before = _take_out_their_modules()
    for name, members in _names_by_module(marked).items():
        vars(_module(name)).update(members)
    try:
        yield marked
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]
        _take_out_their_modules()
        sys.modules.update(before)


@contextmanager
def explaining_imports() -> Iterator[None]:
    """Says why a module of those packages is missing, although others can be imported."""
    try:
        yield
    except UserError as error:
        if isinstance(cause := error.__cause__, ImportError) and _is_theirs(cause.name or ""):
            advice = "Only the modules that docs/tool_files.md lists are supplied"
            raise UserError(f"{error}. {advice}, so import nothing else from there.") from None
        raise


def _is_theirs(module: str) -> bool:
    return module.partition(".")[0] in ("mindspeed_rl", "verl")


def _take_out_their_modules() -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _is_theirs(name)}


def _module(name: str) -> Any:
    if name not in sys.modules:
        parent_name, _, own = name.rpartition(".")
        parent = _module(parent_name) if parent_name else None
        real = PathFinder.find_spec(name, parent and parent.__path__)
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = list(real.submodule_search_locations or ()) if real else []
        sys.modules[name] = module_from_spec(spec)
        if parent:
            setattr(parent, own, sys.modules[name])
    return sys.modules[name]
