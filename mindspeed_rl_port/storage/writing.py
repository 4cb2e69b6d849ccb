"""Writing the run folder's small files."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mindspeed_rl_port.storage.checkpoints import flush

DRAFT = ".msrl-run.json.tmp"
# JSON allows these raw, but many readers take them for line ends.
LINE_BREAK_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def write_atomically(file: Path, content: bytes) -> None:
    draft = file.with_name(DRAFT)
    draft.write_bytes(content)
    flush(draft)
    draft.replace(file)


def write_json_lines(file: Path, mode: str, rows: Iterable[Mapping[str, Any]]) -> None:
    # backslashreplace turns half a surrogate pair into the escape that JSON has for it.
    with file.open(mode, encoding="utf-8", errors="backslashreplace") as stream:
        for row in rows:
            line = json.dumps(_finite(row), ensure_ascii=False, allow_nan=False)
            stream.write(line.translate(LINE_BREAK_ESCAPES) + "\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
