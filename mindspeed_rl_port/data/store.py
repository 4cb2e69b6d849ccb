"""Holds items in a nameless temporary file, so that memory does not grow with the data."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from mindspeed_rl_port.errors import RunError

IN_MEMORY_BYTES = 64 * 2**20

Item = TypeVar("Item")


class StoredItems(Sequence[Item]):
    """Each access gives a new copy."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self.file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.starts = array("q")
        try:
            for item in items:
                self.starts.append(self.file.tell())
                self.file.write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
            self.file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot keep the data in {tempfile.gettempdir()}: {error}. Set TMPDIR to a larger folder."
            ) from None

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        self.file.seek(self.starts[index])
        return pickle.load(self.file)
