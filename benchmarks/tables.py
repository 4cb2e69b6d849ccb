"""Results as docs/performance.md shows them."""

import platform
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import torch


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    head, *body = (f"| {' | '.join(map(str, cells))} |" for cells in (rows[0], *(r.values() for r in rows)))
    print(head, "|---" * len(rows[0]) + "|", *body, "", sep="\n", flush=True)


def describe_machine(device: str) -> str:
    if device == "cpu":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
        hardware = f"{names[0]}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    else:
        hardware = torch.get_device_module(device).get_device_name()
    packages = ("torch", "megatron-core", "transformers")
    return ", ".join([hardware, *(f"{name} {version(name)}" for name in packages)])
