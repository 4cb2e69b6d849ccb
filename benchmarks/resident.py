"""A process's memory, on Linux, and a clock that waits for the device."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch


def return_freed_memory() -> None:
    """For ranks started from now on. Otherwise malloc keeps freed tensors, and they would count."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(64 << 10)


def resident_mib(field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_mib(action: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    action()
    return resident_mib("VmHWM")


def peak_gib(device: str) -> float:
    """An accelerator's peak, or on a CPU this process's, plus what its children hold now."""
    if device != "cpu":
        return torch.get_device_module(device).max_memory_allocated() / 2**30
    children = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    return resident_mib("VmHWM") / 1024 + children / 2**30


def settled_clock(device: str) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()
