"""All that later iterations depend on, besides the engines. A checkpoint holds it as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from mindspeed_rl_port.config.schema.rl import RLConfig

_KEPT = ("position", "put_back", "empty_in_a_row", "evaluation")


@dataclass
class LoopState:
    init_kl_coef: float
    kl_coef: float
    position: int = 0  # rows taken so far
    put_back: list[int] = field(default_factory=list)  # the positions of those among them that start again
    empty_in_a_row: int = 0  # iterations in which filtering left nothing
    evaluation: dict[str, Any] = field(default_factory=dict)  # a few answers of the first and of the latest

    @classmethod
    def restored(cls, saved: Mapping[str, Any], rl: RLConfig) -> Self:
        """A new run has nothing saved. A changed init_kl_coef starts the adaptive control anew."""
        adapts_on = rl.kl_ctrl_type == "adaptive" and saved.get("init_kl_coef") == rl.init_kl_coef
        kept = {name: value for name, value in saved.items() if name in _KEPT and value}
        return cls(rl.init_kl_coef, saved["kl_coef"] if adapts_on else rl.init_kl_coef, **kept)
