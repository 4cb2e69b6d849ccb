"""Holds examples in a nameless temporary file, so that memory does not grow with the data."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from mindspeed_rl_port.errors import RunError

IN_MEMORY_BYTES = 64 * 2**20

Item = TypeVar("Item")


class StoredExamples(Sequence[Item]):
    """Each access gives a new copy. Only what this object pickled is ever unpickled."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array("q")
        try:
            for item in items:
                self._starts.append(self._file.tell())
                self._file.write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot keep the tokenised data in {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a folder with more room."
            ) from None

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        self._file.seek(self._starts[index])
        return pickle.load(self._file)
