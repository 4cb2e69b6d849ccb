"""Read a file that torch.save wrote, without running or importing anything that it names.

`weights_only` cannot do this, even with stubs under `safe_globals`: it lacks pickle protocol 4, in which
MindSpeed-LLM's converters write. So torch maps the file, and is given an unpickler that knows only tensors.
"""

import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from mindspeed_rl_port.errors import UserError


class _Stub(dict[Any, Any]):
    """Stands for every class and function that a file names. It keeps items and attributes as its items."""

    dtype = torch.uint8  # for when it stands for a kind of storage

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def __call__(self, *args: Any) -> "_Stub":
        return _Stub()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, items: Any) -> None: ...


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Each function is a new one, since a file can set attributes on what it gets."""
        if name in ("_rebuild_tensor_v2", "_rebuild_npu_tensor"):  # storage, offset, shape and strides
            return lambda *arguments: torch._utils._rebuild_tensor(*arguments[:4])
        if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *rest: tensor
        if name == "_rebuild_from_type_v2":  # a tensor with attributes
            return lambda rebuild, kind, arguments, state: rebuild(*arguments)
        return _Stub


def read_torch_file(path: Path) -> dict[Any, Any]:
    """Its dictionary. The tensors are mapped, so that only what is used is read."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch would map compressed bytes as they are, and would run a TorchScript archive.
            if any(entry.compress_type or "constants.pkl" in entry.filename for entry in archive.infolist()):
                raise ValueError("it is TorchScript, or was compressed after torch wrote it")
        pickling = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
        return dict(torch.load(path, "cpu", pickling, weights_only=False, mmap=True))
    except Exception as error:  # a bad pickle can raise anything
        fix = "Use a host with more memory than its size" if "allocate mem" in str(error) else "Copy it again"
        raise UserError(f"{path} cannot be read ({error}). {fix}.") from error
