"""Read a file that torch.save wrote, without running or importing anything that it names.

Megatron's files hold its arguments, enums and NumPy state, so torch's `weights_only` refuses them.
"""

import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindspeed_rl_port.errors import UserError

_DTYPES = {"FloatStorage": torch.float32, "BFloat16Storage": torch.bfloat16, "HalfStorage": torch.float16}
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field


class StoredTensor(NamedTuple):
    """Where a tensor's values are."""

    path: Path
    start: int
    length: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self) -> Tensor:
        """Mapped, so that only what is used is read."""
        try:
            data = torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.start, (self.length,)))
            return data.view(self.dtype).as_strided(self.shape, self.strides, self.offset)
        except (OSError, ValueError, RuntimeError) as error:
            raise _unreadable(self.path, error) from error


class Inert(dict[Any, Any]):
    """Stands for every class and function that a file names. It keeps items and attributes as its items."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def __call__(self, *args: Any) -> "Inert":
        return Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, items: Any) -> None: ...


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> StoredTensor | None:
    if not isinstance(storage, StoredTensor):
        return None
    return storage._replace(offset=offset, shape=tuple(shape), strides=tuple(strides))


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file, self._archive = path, file, zipfile.ZipFile(file)
        self._root = self._archive.namelist()[0].partition("/")[0]
        super().__init__(self._archive.open(f"{self._root}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if name in ("_rebuild_tensor_v2", "_rebuild_npu_tensor"):
            return lambda *arguments: _tensor(*arguments)  # a new function, since a file can set attributes
        if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *rest: tensor
        if name == "_rebuild_from_type_v2":  # a tensor with attributes
            return lambda rebuild, kind, arguments, state: rebuild(*arguments)
        return _DTYPES.get(name, Inert)

    def persistent_load(self, saved: Any) -> StoredTensor | None:
        _, dtype, key, *_ = saved
        if dtype is Inert:  # not a kind that weights have
            return None
        entry = self._archive.getinfo(f"{self._root}/data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed after torch wrote it")
        self._file.seek(entry.header_offset)
        header = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(self._file.read(_ZIP_HEADER.size)))
        return StoredTensor(self._path, entry.header_offset + header, entry.file_size, dtype, 0, (), ())


def read_torch_file(path: Path) -> dict[Any, Any]:
    """Its dictionary, with a StoredTensor for each floating-point tensor."""
    try:
        with path.open("rb") as file:
            return dict(_Unpickler(path, file).load())
    except Exception as error:  # a bad pickle can raise anything
        raise _unreadable(path, error) from error


def _unreadable(path: Path, cause: Exception) -> UserError:
    return UserError(f"{path} cannot be read ({cause}). Copy it again.")
