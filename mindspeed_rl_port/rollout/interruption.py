"""How a rank that is sampling learns that the run is stopping, and that its responses will not be used.

A rank takes no other call while it samples, so the controller says so with a file in the run folder.
"""

import time
from pathlib import Path

SECONDS_BETWEEN_LOOKS = 0.25  # the folder may be on a network disk

_file: Path | None = None
_next_look = 0.0
_seen = False


def interrupt_on(file: Path | None) -> None:
    """From now on, sampling in this process is interrupted once `file` has been written to."""
    global _file, _next_look, _seen
    _file, _next_look, _seen = file, 0.0, False


def is_interrupted() -> bool:
    """Cheap enough to ask at every token. Ranks do not all find out at the same one."""
    global _next_look, _seen
    if _file and not _seen and (now := time.monotonic()) >= _next_look:
        _next_look = now + SECONDS_BETWEEN_LOOKS
        _seen = _has_content(_file)
    return _seen


def _has_content(file: Path) -> bool:
    # NFS checks with its server when a file is opened. That a file is missing, it remembers for a minute.
    try:
        with file.open("rb") as stream:
            return bool(stream.read(1))
    except OSError:
        return False
