"""All that later iterations depend on, besides the engines. A checkpoint holds it as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mindspeed_rl_port.config.schema.rl import RLConfig


@dataclass
class LoopState:
    position: int  # rows taken so far
    empty_in_a_row: int  # iterations in which filtering left nothing
    init_kl_coef: float
    kl_coef: float
    evaluation: dict[str, Any]  # a few answers of the first and of the latest evaluation

    @classmethod
    def restored(cls, saved: Mapping[str, Any], rl: RLConfig) -> Self:
        """A new run has nothing saved. A changed init_kl_coef starts the adaptive control anew."""
        adapts_on = rl.kl_ctrl_type == "adaptive" and saved.get("init_kl_coef") == rl.init_kl_coef
        return cls(
            saved.get("position", 0),
            saved.get("empty_in_a_row", 0),
            rl.init_kl_coef,
            saved["kl_coef"] if adapts_on else rl.init_kl_coef,
            saved.get("evaluation") or {},
        )
