"""Turns a config that was given as a mapping into files, and its functions into bytes."""

import functools
import hashlib
import json
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from io import BytesIO
from itertools import count
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import yaml

from mindspeed_rl_port.config.sections import to_tables
from mindspeed_rl_port.config.user_code import GIVEN, GivenFunction
from mindspeed_rl_port.errors import UserError

FUNCTION_KEYS = (
    *("verifier_function", "policy_loss", "adv_estimator", "filter_groups_metric"),
    *("agent", "tools", "environment"),
)
DATA_KEYS = ("data_path", "valid_data_path")
_REGISTRY_LOCK = threading.Lock()  # cloudpickle has one list of the modules that it copies


class WrittenConfig:
    """A mapping of sections as `file` in `folder`, with its rows beside it."""

    def __init__(self, sections: Mapping[str, Any], folder: Path) -> None:
        self.file = folder / "python.yaml"
        self.functions: dict[str, GivenFunction] = {}  # by the name that stands in the file
        self.references: dict[tuple[str, str], str] = {}  # what a run stores in place of the rows' paths
        try:
            self.file.write_text(yaml.safe_dump(self._plain(sections, "")))
        except UserError:  # for a key such as TRL's `reward_funcs`, the name is the fault to report
            to_tables({name: keys for name, keys in sections.items() if name != "defaults"})
            raise

    def _plain(self, value: Any, place: str) -> Any:
        key = place.rpartition(".")[2]
        if value is None or type(value) in (str, int, float, bool):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if key in DATA_KEYS and isinstance(value, list | tuple) and value and all(map(_is_data_set, value)):
            return [self._data_set(item, key, f"{key}_{number}") for number, item in enumerate(value, 1)]
        if key in DATA_KEYS:
            return self._data_set(value, key, place)
        if key in FUNCTION_KEYS and callable(value):
            return self._name(value, place)
        if isinstance(value, Mapping):
            # Sorted, so that functions are numbered alike however it is written, and verifiers first.
            keys = sorted(value, key=str, reverse=True)
            return {str(name): self._plain(value[name], f"{place}.{name}".lstrip(".")) for name in keys}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [self._plain(item, place) for item in value]
        if hasattr(value, "tolist"):  # NumPy's and torch's numbers
            return self._plain(value.tolist(), place)
        hint = f" A function can stand only in {', '.join(FUNCTION_KEYS)}." * callable(value)
        raise UserError(f"{place} should be text, a number or a list, not {value!r:.60}.{hint}")

    def _data_set(self, value: Any, key: str, stem: str) -> str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        path = str(_write_rows(value, self.file.parent, stem))
        self.references[key, path] = f"{GIVEN}rows"
        return path

    def _name(self, function: Callable[..., Any], place: str) -> str:
        """Equal functions get one name, so that `filter_groups_metric` can point at a verifier."""
        named = function.func if isinstance(function, functools.partial) else function
        name = getattr(named, "__name__", type(named).__name__).strip("<>")
        try:
            given = _pack(function)
        except Exception as error:  # whatever an object's own way to be pickled raises
            raise UserError(
                f"{place}: {name} cannot be sent to another process ({error}). Create that object inside the "
                "function, or put the function in a file and name it as path/to/file.py:name."
            ) from error
        names = (GIVEN + name + f"_{number}" * (number > 1) for number in count(1))
        return next(name for name in names if self.functions.setdefault(name, given).digest == given.digest)


def _is_instance(value: Any, module: str, kind: str) -> bool:
    """Without importing the module, which takes seconds."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _is_data_set(item: Any) -> bool:
    """As opposed to a row."""
    return isinstance(item, str | os.PathLike | list | tuple) or _is_instance(item, "datasets", "Dataset")


def _write_rows(rows: Any, folder: Path, place: str) -> Path:
    if _is_instance(rows, "datasets", "Dataset"):
        # A transform is applied, and a column of mixed types decoded, only as rows are read.
        if rows.format["type"] != "custom" and "arrow.json" not in str(rows.data.schema.types):
            rows.select_columns(rows.format["columns"]).to_parquet(path := folder / f"{place}.parquet")
            return path
    elif not isinstance(rows, Sequence):
        raise UserError(f"{place} should be a path, a list of dicts or a datasets.Dataset, not {rows!r:.60}.")
    with (path := folder / f"{place}.jsonl").open("w") as file:
        for number, row in enumerate(rows, 1):
            try:
                file.write(json.dumps({**row}, default=_json_value) + "\n")
            except (TypeError, ValueError) as error:
                message = f"{place}, row {number} should be a dict that JSON can hold: {error}."
                raise UserError(message) from None
    return path


def _json_value(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()


def _pack(function: Callable[..., Any]) -> GivenFunction:
    content, digest = BytesIO(), hashlib.sha256()
    with _REGISTRY_LOCK, ExitStack() as unregister:
        _Pickler(content, unregister).dump(function)
        # An installed function is pickled by name, so its code is added.
        parts = function, getattr(function, "__code__", None)
        _Digester(SimpleNamespace(write=digest.update), unregister).dump(parts)
    return GivenFunction(content.getvalue(), digest.digest())


class _Pickler(cloudpickle.Pickler):
    """Also copies code from modules that are not installed, which another node may lack."""

    def __init__(self, file: Any, unregister: ExitStack) -> None:
        super().__init__(file, protocol=4)
        self._unregister = unregister

    def reducer_override(self, item: Any) -> Any:
        is_cached = isinstance(item, type(functools.cache(len)))
        if is_cached or isinstance(item, FunctionType | type | ModuleType):
            module = item if isinstance(item, ModuleType) else sys.modules.get(item.__module__)
            if module and _is_users(module):
                if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    self._unregister.callback(cloudpickle.unregister_pickle_by_value, module)
                if is_cached:  # cloudpickle would look it up by name
                    return _cached, (item.__wrapped__, item.cache_parameters())
        return super().reducer_override(item)


def _is_users(module: ModuleType) -> bool:
    package, file = module.__name__.partition(".")[0], vars(module).get("__file__") or ""
    is_installed = "-packages/" in file or package in (*sys.stdlib_module_names, "mindspeed_rl_port")
    return package == "__main__" or (file.endswith(".py") and not is_installed)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


class _Digester(_Pickler):
    """Leaves out what differs between processes: files, lines, addresses, and the order of sets."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, ModuleType) and _is_users(item):
            return tuple, (), {name: value for name, value in vars(item).items() if not name.startswith("__")}
        reduced = super().reducer_override(item)
        if reduced is NotImplemented or not isinstance(item, FunctionType | type):
            return reduced
        # The first two parts hold a function's file and a class's random id. The third is its state.
        if isinstance(item, type):
            return tuple, (item.__bases__,), *reduced[2:3]
        reduced[2][1].update(__module__=None, _cloudpickle_submodules=None)  # neither is a part of its code
        return tuple, (item.__code__,), reduced[2]

    def persistent_id(self, item: Any) -> Any:
        """Each result is a new object, since pickle would also record which equal values are one object."""
        if type(item) in (str, bytes):
            return ascii(item).encode()
        if type(item) in (tuple, set, frozenset):
            return [type(item), *(item if type(item) is tuple else sorted(item, key=repr))]
        if isinstance(item, CodeType):
            parts = "code consts names varnames freevars argcount kwonlyargcount flags exceptiontable"
            return [getattr(item, f"co_{part}") for part in parts.split()]
        if _is_instance(item, "torch", "Tensor"):
            return [item.dtype, item.tolist()]
        return None
