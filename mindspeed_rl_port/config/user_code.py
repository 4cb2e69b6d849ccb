"""Loads a function that the user names in a config: a reward, a loss or an advantage estimator."""

import ast
import hashlib
import importlib
import importlib.util
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mindspeed_rl_port.errors import UserError

GIVEN = "<python>:"  # starts the name of a function, or of rows, that was passed to the Python API
GONE = "was passed to msrl.train or msrl.evaluate, and a config file holds only its name"


class GivenFunction(NamedTuple):
    pickled: bytes
    digest: bytes  # of its code and the values that it captured


# By name. A process serves one run, and a config holds only the names, since it goes to ranks with each call.
given_functions: dict[str, GivenFunction] = {}
_unpickle = cache(pickle.loads)


class Portable(str):
    """A function's name. If that function was given in Python, it goes wherever the name is sent."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (str(self), given_functions.get(self))


def _receive(name: str, function: GivenFunction | None) -> Portable:
    if function:
        given_functions[name] = function
    return Portable(name)


def load_function(spec: str) -> Callable[..., Any]:
    """Return the function named by `path/to/file.py:name` or `module:name`, or given in Python."""
    source, _, name = spec.rpartition(":")
    try:
        if spec in given_functions:
            return _unpickle(given_functions[spec].pickled)  # it imports what the function uses
        if spec.startswith(GIVEN):
            raise UserError(f"it {GONE}.")
        if not source or not name.isidentifier():
            raise UserError("it does not name a function. Write path/to/file.py:name or module:name.")
        return _function_in(source, name)
    except UserError as error:
        raise UserError(f"Cannot load '{spec}': {error}") from None
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"Cannot load '{spec}': importing it raised {cause}") from error


def _function_in(source: str, name: str) -> Callable[..., Any]:
    is_file = source.endswith(".py")
    module = _import_file(Path(source).expanduser().resolve()) if is_file else _import_module(source)
    function = getattr(module, name, None)
    if not callable(function):
        members = vars(module).items()
        defined = [key for key, item in members if getattr(item, "__module__", "") == module.__name__]
        raise UserError(f"{source} has no function '{name}'. It defines: {', '.join(defined) or 'nothing'}.")
    return function


def code_of(spec: str) -> bytes:
    """What resuming compares of a function: its module's text, without comments and spacing."""
    if spec.startswith(GIVEN):
        return given_functions[spec].digest
    module = spec.rpartition(":")[0]
    if not module.endswith(".py"):
        found = importlib.util.find_spec(module)
        module = found.origin if found and found.origin else ""
    path = Path(module).expanduser()
    if path.suffix != ".py" or not path.is_file():  # built in, compiled or zipped
        return b""
    return ast.unparse(ast.parse(path.read_bytes())).encode()


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists; something that it imports does not.
    raise UserError(f"there is no module '{name}'. Install it, or name its file as path/to/file.py:name.")


@cache
def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"there is no file {path}. A relative path starts at the current folder.")
    # Named after the whole path, so that two files called reward.py stay apart.
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # It may import its neighbours; last, so they shadow nothing.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
