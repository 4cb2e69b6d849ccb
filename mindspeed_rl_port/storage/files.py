"""Reading and writing the run folder's small files."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

DRAFT = ".msrl-run.json.tmp"
# JSON allows these raw, but many readers take them for line ends.
LINE_BREAK_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def flush(*paths: Path) -> None:
    """To the disk itself, so that a rename cannot outlive its files in a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some network file systems cannot flush a folder
                raise
        finally:
            os.close(descriptor)


def write_atomically(file: Path, content: bytes, draft: Path | None = None) -> None:
    """Writes a draft, by default beside the file, and renames it."""
    draft = draft or file.with_name(DRAFT)
    try:
        draft.write_bytes(content)
        flush(draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def write_json_lines(file: Path, mode: str, rows: Iterable[Mapping[str, Any]]) -> None:
    # backslashreplace turns half a surrogate pair into the escape that JSON has for it.
    with file.open(mode, encoding="utf-8", errors="backslashreplace") as stream:
        for row in rows:
            line = json.dumps(for_json(row), ensure_ascii=False, allow_nan=False)
            stream.write(line.translate(LINE_BREAK_ESCAPES) + "\n")


def read_objects(file: Path) -> Iterator[dict[str, Any]]:
    if file.is_file():
        with file.open("rb") as lines:
            yield from parse_objects(lines)


def parse_objects(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """The whole lines of a JSONL file. A live or killed run may have left half of one."""
    for line in lines:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            yield row


def read_metrics(folder: Path) -> Iterator[tuple[int, dict[str, float]]]:
    for row in read_objects(folder / "metrics.jsonl"):
        if isinstance(iteration := row.pop("iteration", None), int):
            values = {name: math.nan if value is None else value for name, value in row.items()}
            yield iteration, {name: value for name, value in values.items() if isinstance(value, int | float)}


def iteration_of(line: bytes) -> float:
    """Of a line of metrics.jsonl. One that was cut short, or that no run wrote, belongs to no iteration."""
    match = re.match(rb'\{"iteration": (\d+).*\}\r?\n', line)
    return int(match[1]) if match else math.inf


def for_json(value: Any) -> Any:
    """JSON has no NaN or infinity, and knows none of NumPy's or torch's numbers."""
    if isinstance(value, Mapping):
        return {key: for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
