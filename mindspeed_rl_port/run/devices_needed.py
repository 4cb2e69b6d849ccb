"""Refuse a run whose devices are missing, before the slow imports and any download."""

from math import ceil
from pathlib import Path

from mindspeed_rl_port.cluster.ray_session import running_cluster
from mindspeed_rl_port.config.hardware import KNOWN, find_hardware
from mindspeed_rl_port.config.resolve import torchrun_world_size
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.memory.estimate import device_count

_VENDORS = {"npu": "Ascend", "cuda": "NVIDIA"}


def require_device(config: Config) -> None:
    """A running cluster may have devices that its head lacks, so there the placement has the last word."""
    kind = config.run.device
    if kind not in _VENDORS:
        return
    from mindspeed_rl_port.devices.select import PLATFORMS, visible_devices

    count, hardware = device_count(config), find_hardware(config.run.hardware)
    reason = PLATFORMS[kind].why_absent()
    if not reason and torchrun_world_size() is None and (here := visible_devices(kind)) < count:
        reason = f"this machine has {here}"
    if not reason or running_cluster():
        return
    needed = f"{count} {_VENDORS[kind]} device(s)"
    if hardware in KNOWN and hardware:
        needed += f" ({hardware.name}, {ceil(count / hardware.per_node)} node(s))"
    raise UserError(
        f"{Path(config.source).stem or 'This run'} needs {needed}, but {reason}.\n"
        "  To run it: start it where they are (docs/devices.md), or set RAY_ADDRESS to their cluster.\n"
        "  For other devices: set megatron_training.device and .hardware, and `msrl plan` says what fits.\n"
        f"  To try it small on this machine: --config-name {config.algorithm}_smollm2_135m_cpu"
    )
