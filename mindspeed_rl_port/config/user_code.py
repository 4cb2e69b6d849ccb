"""Loads a function that the user names in a config: a reward, a loss or an advantage estimator."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from mindspeed_rl_port.errors import UserError


def load_function(spec: str) -> Callable[..., Any]:
    """Return the function named by `path/to/file.py:name` or `module:name`."""
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise UserError(f"'{spec}' does not name a function. Write path/to/file.py:name or module:name.")
    try:
        module = _import_file(source) if source.endswith(".py") else _import_module(source)
    except UserError as error:
        raise UserError(f"Cannot load '{spec}': {error}") from None
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"Cannot load '{spec}': importing {source} raised {cause}") from error
    function = getattr(module, name, None)
    if not callable(function):
        defined = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise UserError(
            f"Cannot load '{spec}': {source} has no function '{name}'. "
            f"It defines: {', '.join(defined) or 'nothing'}."
        )
    return function


def code_of(spec: str) -> bytes:
    """What resuming compares of a function: its module's text, without comments and spacing."""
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
        raise UserError(
            f"there is no module '{name}'. Install it, or name its file as path/to/file.py:name."
        ) from None


def _import_file(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"there is no file {path}. A relative path starts at the current folder.")
    # Named after the whole path, so that two files called reward.py stay apart and each runs once.
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # It may import its neighbours; last, so they shadow nothing.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
