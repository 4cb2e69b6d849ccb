"""Keeps tokenised examples from one start to the next, each set in a zip file, which has checksums.

`datasets` caches only rows that fit one Arrow schema, and a verifier's columns need not.
"""

import hashlib
import os
import pickle
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from zipfile import ZipFile

from mindspeed_rl_port.data.store import StoredItems

MOST_BYTES = 10 * 2**30
_LIBRARIES = ("jinja2", "numpy", "openpyxl", "pyarrow", "tokenizers", "transformers")


def entry_for(files: Iterable[Path], settings: object) -> Path:
    """Where the examples belong that this code makes of these files. `settings` counts by its repr."""
    digest = hashlib.sha256(ascii([settings, sys.version, *map(version, _LIBRARIES)]).encode())
    for path in (*sorted(Path(__file__).parent.glob("*.py")), *files):
        with suppress(OSError), path.open("rb") as file:  # its reader explains a file that cannot be read
            digest.update(hashlib.file_digest(file, "sha256").digest())
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mindspeed_rl_port")
    return Path(os.path.expanduser(os.environ.get("MSRL_CACHE") or usual), f"{digest.hexdigest()}.examples")


def read(entry: Path) -> tuple[StoredItems[Any], Any] | None:
    """What `write` was given, or None if that is missing or damaged. A run never needs the entry again."""
    with suppress(Exception), entry.open("rb") as file, ZipFile(file) as archive:
        if os.fstat(file.fileno()).st_uid == os.getuid():  # another user's pickle could run their code
            items: StoredItems[Any] = StoredItems()
            items.starts, rest = pickle.loads(archive.read("rest"))
            shutil.copyfileobj(archive.open("items"), items.file)
            with suppress(OSError):
                os.utime(entry)
            return items, rest
    return None


def write(entry: Path, items: StoredItems[Any], rest: object) -> None:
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
