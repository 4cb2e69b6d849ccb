"""What this process's simulated device holds, and what it has done."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from types import FrameType

_CALLERS = ("mindspeed_rl_port/", "megatron/core/", "tests/", "benchmarks/")


class DeviceError(RuntimeError):
    """Something that a real accelerator refuses, or gets silently wrong."""

    def __init__(self, mistake: str) -> None:
        super().__init__(f"Simulated device: {mistake}, at {source_line()}.")


@dataclass
class Gauge:
    """Bytes."""

    now: int = 0
    peak: int = 0

    def add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)

    def reset_peak(self) -> None:
        self.peak = self.now


@dataclass
class Work:
    kernels: int = 0
    product_flops: int = 0
    other_bytes: int = 0  # read and written outside matrix products and attention
    waits: Counter[str] = field(default_factory=Counter)  # of the host for the device, by source line


@dataclass
class Ledger:
    allocated: Gauge = field(default_factory=Gauge)
    reserved: Gauge = field(default_factory=Gauge)  # the same, with what the allocator keeps cached
    pinned: Gauge = field(default_factory=Gauge)  # on the host, with what its allocator keeps cached
    work: Work = field(default_factory=Work)
    communicators: dict[str, tuple[str, int]] = field(default_factory=dict)  # name: description, ranks
    communicator_bytes: int = 0

    def allocate(self, size: int) -> None:
        """A negative size frees."""
        self.allocated.add(size)
        if self.allocated.now > self.reserved.now:
            self.reserved.add(self.allocated.now - self.reserved.now)

    def wait(self) -> None:
        self.work.waits[source_line()] += 1

    def start_counting(self) -> Work:
        self.work = Work()
        self.allocated.reset_peak()
        return self.work


LEDGER = Ledger()


def source_line() -> str:
    """The innermost caller that is neither torch nor the simulator."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not any(part in frame.f_code.co_filename for part in _CALLERS):
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"
