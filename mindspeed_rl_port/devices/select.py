"""Choose a device and make it this process's own."""

from dataclasses import dataclass

import torch

from mindspeed_rl_port.config.schema import RoleConfig
from mindspeed_rl_port.devices import cpu
from mindspeed_rl_port.devices.kernel import Kernel
from mindspeed_rl_port.errors import UserError


@dataclass(frozen=True)
class Device:
    place: torch.device
    backend: str  # of torch.distributed
    kernel: Kernel

    def release_memory(self) -> None:
        """Give the allocator's cached blocks back, so that a rollout engine can have them."""


def choose_device(requested: str) -> str:
    """The kind of device that `megatron_training.device` stands for."""
    if requested not in ("auto", "cpu"):
        raise UserError(
            f"megatron_training.device={requested} is not supported by this release. "
            "Set megatron_training.device=cpu."
        )
    return "cpu"


def activate(kind: str, role: RoleConfig) -> Device:
    assert kind == "cpu"
    cpu.patch_for_cpu()
    return Device(torch.device("cpu"), "gloo", cpu.FlashKernel())
