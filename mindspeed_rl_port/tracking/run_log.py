"""What the report knows of one run: its config, its curves and its warnings."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mindspeed_rl_port.storage.files import read_metrics
from mindspeed_rl_port.tracking.diagnosis import Diagnosis
from mindspeed_rl_port.tracking.history import Curve

STANDARD_ERROR = re.compile(r"(eval/[^/]+)_stderr")  # one level only, since a source may have any name


class RunLog:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = _read_config(folder / "config.yaml")
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.iteration = 0
        is_quick_start = str(self.setting("megatron_training", "data_path")).startswith("builtin:")
        ignores_eos = bool(self.setting("generate_config", "sampling_config", "ignore_eos"))
        uses_tools = any(
            self.setting("rl_config", key) for key in ("tools", "environment", "multi_turn_enable")
        )
        self.diagnosis = Diagnosis(cuts_on_purpose=is_quick_start or ignores_eos, uses_tools=uses_tools)
        for iteration, metrics in read_metrics(folder):
            self.add(iteration, metrics)
        self.diagnosis.reported.clear()  # a resumed run's terminal has shown none

    def add(self, iteration: int, metrics: Mapping[str, float]) -> list[str]:
        """Takes in an iteration, and returns the warnings that it calls for."""
        self.iteration = iteration
        errors = {m[1]: float(metrics[name]) for name in metrics if (m := STANDARD_ERROR.fullmatch(name))}
        for name, value in metrics.items():
            self.curves[name].add(iteration, float(value), errors.get(name, math.nan))
        return self.diagnosis.add(iteration, metrics)

    def setting(self, *keys: str) -> Any:
        value: Any = self.config
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @property
    def algorithm(self) -> str:
        if self.iteration == 0 and self.curves:
            return "Evaluation"  # `msrl eval` wrote the folder, or training has not got further
        return str(self.setting("megatron_training", "stage") or "").removeprefix("ray_").upper()


def _read_config(file: Path) -> dict[str, Any]:
    """The curves are worth showing even without it."""
    try:
        config = yaml.safe_load(file.read_bytes())
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) else {}
