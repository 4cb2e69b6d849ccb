"""The driver: when it starts, the variables that it reads as it does, and the module `torch.<device>`."""

import contextlib
import os
import re
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from simulator.ledger import LEDGER, DeviceError

VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}
_MEMORY = {"cuda": 79 * 2**30, "npu": 64 * 2**30}
_READ_AT_START = re.compile(
    r"PYTORCH_(\w+_)?ALLOC_CONF|\w+_VISIBLE_DEVICES|CUDA_DEVICE_MAX_CONNECTIONS|NVIDIA_TF32_OVERRIDE"
    r"|CUBLAS_WORKSPACE_CONFIG|CLOSE_MATMUL_K_SHIFT"
)


class Driver:
    kind = ""  # "cuda" or "npu"
    shapes_only = False
    selected = 0
    started_in: int | None = None  # a process

    def start(self) -> None:
        if self.started_in == os.getpid():
            return
        if self.started_in is not None:
            raise DeviceError("a forked process uses a driver that its parent started")
        self.started_in, self._variables = os.getpid(), _start_variables()
        if self.kind == "npu" and {"PYTORCH_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"} <= self._variables.keys():
            raise DeviceError("PYTORCH_ALLOC_CONF and PYTORCH_NPU_ALLOC_CONF are both set")

    def check_variables(self) -> None:
        """A real driver ignores them in silence."""
        self.start()
        if late := sorted({name for name, _ in _start_variables().items() ^ self._variables.items()}):
            raise DeviceError(f"{', '.join(late)} changed after the {self.kind} driver had started")

    def device_count(self) -> int:
        visible = os.environ.get(VISIBLE[self.kind])
        if visible is None:
            return int(os.environ.get("MSRL_SIMULATED_DEVICES", "1"))
        return len([number for number in visible.split(",") if number.isdigit()])

    def set_device(self, device: int | torch.device) -> None:
        index = device if isinstance(device, int) else self.selected  # a torch.device of ours says 0
        if index >= self.device_count():
            raise DeviceError(f"there is no device {index}")
        self.check_variables()
        self.selected = index


DRIVER = Driver()


def _start_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _READ_AT_START.fullmatch(name)}


class Stream:
    """Also an event. Kernels finish before they return, so only the host's waits are of interest."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.device_type = torch._C._get_privateuse1_backend_name()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream)

    def __hash__(self) -> int:
        return 0

    def wait(self, *args: Any) -> None: ...

    wait_stream = wait_event = record = wait

    def record_event(self, *args: Any) -> "Stream":
        return self

    def synchronize(self) -> None:
        LEDGER.wait()


def _empty_cache() -> None:
    LEDGER.reserved.now = LEDGER.allocated.now


def _reset_peaks(*device: Any) -> None:
    LEDGER.allocated.reset_peak()
    LEDGER.reserved.reset_peak()


def _properties(*device: Any) -> SimpleNamespace:
    name = f"Simulated {DRIVER.kind} device"
    return SimpleNamespace(name=name, total_memory=_MEMORY[DRIVER.kind], major=9, minor=0)


def _capability(*device: Any) -> tuple[int, ...] | None:
    stated = "9.0" if DRIVER.kind == "cuda" else os.environ.get("TORCH_NPU_DEVICE_CAPABILITY")
    return tuple(map(int, stated.split("."))) if stated else None


def _free_and_total(*device: Any) -> tuple[int, int]:
    return _MEMORY[DRIVER.kind] - LEDGER.reserved.now - LEDGER.communicator_bytes, _MEMORY[DRIVER.kind]


def _after_start(function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        DRIVER.start()
        return function(*args, **kwargs)

    return call


def device_module(name: str) -> ModuleType:
    """Kernels draw from the host's generator, so that is the device's too."""
    starting = {
        "_lazy_init": lambda: None,
        "set_device": DRIVER.set_device,
        "current_device": lambda: DRIVER.selected,
        "synchronize": lambda *device: LEDGER.wait(),
        "current_stream": Stream,
        "default_stream": Stream,
        "get_device_properties": _properties,
        "get_device_name": lambda *device: _properties().name,
        "get_device_capability": _capability,
        "mem_get_info": _free_and_total,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    module = ModuleType(name)
    vars(module).update(
        {attribute: _after_start(function) for attribute, function in starting.items()},
        Stream=Stream,
        Event=Stream,
        stream=contextlib.nullcontext,
        device_count=DRIVER.device_count,
        is_available=lambda: DRIVER.device_count() > 0,
        is_initialized=lambda: DRIVER.started_in is not None,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda *args, **kwargs: True,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        _is_in_bad_fork=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=torch.default_generator.manual_seed,
        default_generators=(torch.default_generator,) * 16,
        empty_cache=_empty_cache,
        memory_allocated=lambda *device: LEDGER.allocated.now,
        max_memory_allocated=lambda *device: LEDGER.allocated.peak,
        memory_reserved=lambda *device: LEDGER.reserved.now,
        max_memory_reserved=lambda *device: LEDGER.reserved.peak,
        reset_peak_memory_stats=_reset_peaks,
    )
    return module
