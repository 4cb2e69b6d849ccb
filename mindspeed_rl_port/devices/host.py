"""This process's threads and allocator, when the CPU is its device."""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's mallopt
_CPU_QUOTA_FILES = (
    ("/sys/fs/cgroup/cpu.max",),
    ("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
)


def keep_freed_memory() -> None:
    """glibc gives a large tensor's pages back to the kernel, which faults and zeroes them for the next."""
    if not any(name.startswith("MALLOC_") and name != "MALLOC_ARENA_MAX" for name in os.environ):
        with suppress(AttributeError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_MAX, 0)
            mallopt(_M_TRIM_THRESHOLD, -1)


def fit_threads_to_quota() -> None:
    """torch starts a thread for each of the machine's cores, even in a container that may use only a few."""
    for files in () if "OMP_NUM_THREADS" in os.environ else _CPU_QUOTA_FILES:
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join(Path(file).read_text() for file in files).split())
            if 0 < quota < period * torch.get_num_threads():
                torch.set_num_threads(math.ceil(quota / period))
