"""A process's resident memory, on Linux."""

import os
import re
from collections.abc import Callable
from pathlib import Path


def return_freed_memory() -> None:
    """For ranks started from now on. Otherwise malloc keeps freed tensors, and they would count."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(64 << 10)


def resident_mib(field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_mib(action: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    action()
    return resident_mib("VmHWM")
