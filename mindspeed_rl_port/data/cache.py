"""Keeps tokenised examples in files: a nameless one for the run, and a zip, with checksums, for the next.

`datasets` caches only rows that fit one Arrow schema, and a verifier's columns need not.
"""

import hashlib
import os
import pickle
import shutil
import sys
import weakref
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import NamedTemporaryFile, SpooledTemporaryFile, gettempdir
from typing import Any
from zipfile import ZipFile

from mindspeed_rl_port.errors import RunError

IN_MEMORY_BYTES = 64 * 2**20  # of one run's examples
MOST_BYTES = 10 * 2**30  # of the cache's folder
_LIBRARIES = ("jinja2", "numpy", "openpyxl", "pyarrow", "tokenizers", "transformers")


class StoredItems(Sequence[Any]):
    """Memory does not grow with the items. Each access gives a new copy."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self.file = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.starts = array("q")
        try:
            for item in items:
                self.starts.append(self.file.tell())
                self.file.write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
            self.file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot keep the data in {gettempdir()}: {error}. Set TMPDIR to a larger folder."
            ) from None

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        self.file.seek(self.starts[index])
        return pickle.load(self.file)


def entry_for(files: Iterable[Path], settings: object) -> Path:
    """Where the examples belong that this code makes of these files. `settings` counts by its repr."""
    digest = hashlib.sha256(ascii([settings, sys.version, *map(version, _LIBRARIES)]).encode())
    for path in (*sorted(Path(__file__).parent.glob("*.py")), *files):
        with suppress(OSError), path.open("rb") as file:  # its reader explains a file that cannot be read
            digest.update(hashlib.file_digest(file, "sha256").digest())
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mindspeed_rl_port")
    return Path(os.path.expanduser(os.environ.get("MSRL_CACHE") or usual), f"{digest.hexdigest()}.examples")


def read(entry: Path) -> tuple[StoredItems, Any] | None:
    """What `write` was given, or None if that is missing or damaged. A run never needs the entry again."""
    with suppress(Exception), entry.open("rb") as file, ZipFile(file) as archive:
        if os.fstat(file.fileno()).st_uid == os.getuid():  # another user's pickle could run their code
            items = StoredItems()
            items.starts, rest = pickle.loads(archive.read("rest"))
            shutil.copyfileobj(archive.open("items"), items.file)
            with suppress(OSError):
                os.utime(entry)
            return items, rest
    return None


def write(entry: Path, items: StoredItems, rest: object) -> None:
    """Also removes the entries that were used longest ago, until the others fit in MOST_BYTES."""
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A draft that a killed process leaves behind is removed in its turn, like an entry.
    with NamedTemporaryFile(suffix=entry.suffix, dir=entry.parent, delete=False) as draft:
        try:
            with ZipFile(draft, "w") as archive:
                archive.writestr("rest", pickle.dumps((items.starts, rest)))
                with archive.open("items", "w", force_zip64=True) as member:
                    items.file.seek(0)
                    shutil.copyfileobj(items.file, member)
            os.replace(draft.name, entry)
        finally:
            Path(draft.name).unlink(missing_ok=True)
    room = MOST_BYTES
    with suppress(FileNotFoundError):  # another run is doing the same
        for other in sorted(entry.parent.glob(f"*{entry.suffix}"), key=os.path.getmtime, reverse=True):
            room -= max(other.stat().st_size, MOST_BYTES // 1000)
            if room < 0 and other != entry:
                other.unlink()
