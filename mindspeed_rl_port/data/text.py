"""Opens a file, whatever its compression and encoding."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, TextIO

from fsspec.compression import compr

from mindspeed_rl_port.errors import Note, UserError

LONGEST_ROW = 8 * 2**20  # characters of a text file, or bytes of an Arrow table
FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "CSV"),
    ".xlsx": "Excel",
    ".parquet": "parquet",
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
}
SUFFIXES = ", ".join(FORMATS)
# By content, since a browser unpacks a .gz and keeps its name, and a .parquet.gzip is not gzip.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd"}


def format_of(name: str) -> str | None:
    return FORMATS.get(Path(re.sub(r"\.(gz|gzip|bz2|xz|zst|zstd)$", "", name.lower())).suffix)


def too_long(place: str) -> UserError:
    return UserError(f"{place}: the row is over the limit of {LONGEST_ROW >> 20} MiB. Shorten or remove it.")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        codec = next((name for mark, name in _COMPRESSIONS.items() if file.peek().startswith(mark)), None)
        with compr[codec](file, mode="rb") as content:
            yield content


@contextmanager
def open_text(path: Path, note: Note, is_spreadsheet: bool = False) -> Iterator[TextIO]:
    encoding = _encoding(path, note, is_spreadsheet)
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError:
        with open_bytes(path) as file, io.TextIOWrapper(file, encoding, "replace") as text:
            lines = enumerate(iter(lambda: text.readline(LONGEST_ROW), ""), 1)
            number = next((number for number, line in lines if "\ufffd" in line), 1)
        name = encoding.removesuffix("-sig").upper()
        raise UserError(f"{path}, line {number}: the text is not {name}. Save the file as UTF-8.") from None


def _encoding(path: Path, note: Note, is_spreadsheet: bool) -> str:
    """Unicode, unless the file is plainly what Chinese or Western Windows writes by default.

    charset_normalizer refuses GBK maths such as "∵△ABC≌△DEF". With a threshold high enough to read that, it
    misreads Big5, Cyrillic and damaged UTF-8, and at every threshold it misreads some short UTF-8 files.
    """
    with open_bytes(path) as file:
        if (marked := json.detect_encoding(file.read(4))) != "utf-8":
            return marked
        file.seek(0)
        lines = iter(lambda: file.readline(2**16), b"")
        sample = list(islice((line for line in lines if not line.isascii()), 1000))
    # A line that was cut at the read's limit may end inside a character.
    is_utf8 = ["\ufffd" not in line.decode(errors="replace").removesuffix("\ufffd") for line in sample]
    if 4 * sum(is_utf8) >= len(sample):
        return "utf-8"
    runs = re.findall(rb"[\x80-\xff]+", content := b"".join(sample))
    if 4 * sum(len(run) == 1 for run in runs) >= 3 * len(runs):
        encoding = "cp1252" if is_spreadsheet else "utf-8"
    else:
        characters = re.sub("[\0-\x7f]", "", content.decode("gb18030", "replace"))
        common = len(characters.encode("gb2312", "ignore")) // 2
        encoding = "gb18030" if common >= 0.9 * len(characters) else "utf-8"
    if encoding != "utf-8":
        shown = re.findall(".{0,20}[^\0-\x7f].{0,20}", sample[0].decode(encoding, "replace"))[0]
        note(f"{path} is not UTF-8, and is read as {encoding}: {shown!r}. If wrong, save it as UTF-8.")
    return encoding
