"""Choose a device and make it this process's own."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import torch

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import KernelConfig, RoleConfig
from mindspeed_rl_port.devices import cpu, cuda, npu
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.devices.kernel import Kernel
from mindspeed_rl_port.errors import UserError


class Platform(Protocol):
    """What each of the modules cpu, cuda and npu supplies."""

    BACKEND: str  # of torch.distributed
    NETWORK_ADVICE: str  # for ranks that cannot reach each other

    def why_absent(self) -> str | None: ...
    def prepare(self) -> None:
        """Runs before the process first touches the device."""

    def kernel(self) -> Kernel: ...
    def fused(self, role: RoleConfig) -> FusedKernels: ...
    def optional(self, role: RoleConfig) -> FusedKernels:
        """Forms that give way to those of fused(), or to plain torch, if they fail their check."""

    def honoured_keys(self, role: RoleConfig) -> tuple[str, ...]:
        """The keys of KernelConfig that these two go by."""


PLATFORMS: dict[str, Platform] = {"npu": npu, "cuda": cuda, "cpu": cpu}  # in the order that `auto` tries


@dataclass(frozen=True)
class Device:
    place: torch.device
    backend: str
    kernel: Kernel
    fused: Callable[[RoleConfig], FusedKernels]
    optional: Callable[[RoleConfig], FusedKernels]
    network_advice: str

    def use_in_this_thread(self) -> None:
        """A new thread starts on device 0."""
        torch.get_device_module(self.place).set_device(self.place)

    def release_memory(self) -> None:
        """Give the allocator's cached blocks back, so that a rollout engine can have them."""
        if self.place.type != "cpu":
            module = torch.get_device_module(self.place)
            module.synchronize()
            module.empty_cache()


def is_here(kind: str) -> bool:
    return PLATFORMS[kind].why_absent() is None


def visible_devices(kind: str) -> int:
    return int(torch.get_device_module(kind).device_count())


def choose_device(requested: str, in_cluster: Callable[[], Collection[str] | None] = lambda: None) -> str:
    """The kind of device that `megatron_training.device` stands for.

    `in_cluster` lists the accelerators of a running cluster, or gives None if there is no cluster. It is
    asked only when this machine lacks the device, as a head node may.
    """
    if requested == "auto":
        kind = next(filter(is_here, PLATFORMS))
        elsewhere = (in_cluster() or ()) if kind == "cpu" else ()
        return next((other for other in PLATFORMS if other in elsewhere), kind)
    reason = PLATFORMS[requested].why_absent()
    # A cluster's nodes may still be joining, so there the wait for resources has the last word.
    if reason and in_cluster() is None:
        raise UserError(
            f"megatron_training.device={requested}, but {reason}. Run where that device is (see "
            "docs/devices.md), or set megatron_training.device=auto."
        )
    return requested


def device_notices(config: Config, kind: str) -> list[str]:
    """The start-up line for the kernel keys that are switched on and do nothing on this device."""
    idle = {
        key
        for role in config.roles.values()
        for key, default in KernelConfig()
        if getattr(role.kernels, key) not in (default, "local")
        and key not in ("fused_kernels", *PLATFORMS[kind].honoured_keys(role))
    }
    return [f"No effect on {kind}: {', '.join(sorted(idle))} (see docs/devices.md)."] if idle else []


def activate(kind: str, deterministic: bool = False) -> Device:
    platform = PLATFORMS[kind]
    if deterministic:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if reason := platform.why_absent():
        raise UserError(f"A rank on {os.uname().nodename} cannot use its {kind} device: {reason}.")
    platform.prepare()
    place = torch.device("cpu") if kind == "cpu" else _take_device(kind)
    return Device(
        place, platform.BACKEND, platform.kernel(), platform.fused, platform.optional, platform.NETWORK_ADVICE
    )


def _take_device(kind: str) -> torch.device:
    module, index = torch.get_device_module(kind), int(os.environ.get("LOCAL_RANK", "0"))
    if index >= module.device_count():
        raise UserError(
            f"Local rank {index} on {os.uname().nodename} has no device: {module.device_count()} {kind} "
            "device(s) are visible. Start no more ranks on a node than it has devices."
        )
    module.set_device(index)
    return torch.empty(0, device=kind).device
