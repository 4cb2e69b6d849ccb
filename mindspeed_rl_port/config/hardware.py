"""The devices that `megatron_training.hardware` can name."""

import re
from typing import NamedTuple

from mindspeed_rl_port.config.schema.run import RunConfig

GIB = 2**30
RESERVED = 0.08  # of a device: its runtime, and the allocator's gaps
NCCL_MIB = 300  # an allowance for each group. NCCL's own figure varies with the links that it finds


class Hardware(NamedTuple):
    name: str
    size: float
    per_node: int = 8
    is_ascend: bool = False

    @property
    def usable(self) -> float:
        return self.size * (1 - RESERVED)


A2 = Hardware("A2", 64 * GIB, is_ascend=True)
KNOWN = (
    A2,
    Hardware("A3", 64 * GIB, per_node=16, is_ascend=True),  # a device is one die, and a card has two
    Hardware("A100", 80 * GIB),
    Hardware("H100", 79 * GIB),
    Hardware("H200", 139 * GIB),
)
CHOICES = f"{', '.join(device.name for device in KNOWN)}, or a size such as 32GiB"


def find_hardware(name: str | None) -> Hardware | None:
    text = (name or "").strip().upper()
    # Vendors write GB for GiB.
    if (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:G|GB|GIB)?", text)) and float(size[1]):
        return Hardware(f"{size[1]} GiB", float(size[1]) * GIB)
    return next((device for device in KNOWN if device.name == text), None)


def is_ascend(run: RunConfig) -> bool:
    hardware = find_hardware(run.hardware)
    return run.device == "npu" or bool(hardware and hardware.is_ascend)
