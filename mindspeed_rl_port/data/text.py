"""Opens a text file, whatever its compression and encoding."""

import gzip
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, TextIO, cast

from mindspeed_rl_port.config.yaml_text import bom_encoding
from mindspeed_rl_port.errors import UserError

LONGEST_ROW = 8 * 2**20  # characters of a text file, or bytes of an Arrow table
Note = Callable[[str], None]


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: the row is over the limit of {LONGEST_ROW // 2**20} MiB. Shorten or remove it."
    )


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if is_gzip else path.open("rb")


@contextmanager
def open_text(path: Path, note: Note, is_spreadsheet: bool = False) -> Iterator[TextIO]:
    with open_bytes(path) as file:
        marked = bom_encoding(file.read(4))
    encoding = marked or _unmarked_encoding(path, note, is_spreadsheet)
    try:
        with io.TextIOWrapper(open_bytes(path), encoding) as text:
            yield text
    except UnicodeError:
        with io.TextIOWrapper(open_bytes(path), encoding, "replace") as text:
            lines = enumerate(iter(lambda: text.readline(LONGEST_ROW), ""), 1)
            number = next((number for number, line in lines if "\ufffd" in line), 1)
        name = encoding.removesuffix("-sig").upper()
        raise UserError(f"{path}, line {number}: the text is not {name}. Save the file as UTF-8.") from None


def _unmarked_encoding(path: Path, note: Note, is_spreadsheet: bool) -> str:
    """UTF-8, unless the file is plainly what Chinese or Western Windows writes by default."""
    with open_bytes(path) as file:
        lines = iter(lambda: file.readline(2**16), b"")
        sample = list(islice((line for line in lines if not line.isascii()), 1000))
    # A line that was cut at the read's limit may end inside a character.
    is_utf8 = ["\ufffd" not in line.decode(errors="replace").removesuffix("\ufffd") for line in sample]
    if 4 * sum(is_utf8) >= len(sample):
        return "utf-8"
    content = b"".join(sample)
    runs = re.findall(rb"[\x80-\xff]+", content)
    if 4 * sum(len(run) == 1 for run in runs) >= 3 * len(runs):
        encoding = "cp1252" if is_spreadsheet else "utf-8"
    else:
        characters = re.sub("[\0-\x7f]", "", content.decode("gb18030", "replace"))
        common = len(characters.encode("gb2312", "ignore")) // 2
        encoding = "gb18030" if common >= 0.9 * len(characters) else "utf-8"
    if encoding != "utf-8":
        with suppress(UnicodeError):
            shown = re.findall(".{0,20}[^\0-\x7f].{0,20}", sample[0].decode(encoding))[0]
            note(
                f"{path} is not UTF-8, and is read as {encoding}: {shown!r}. "
                "If that is wrong, save it as UTF-8."
            )
    return encoding
