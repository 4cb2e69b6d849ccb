"""MindSpeed-RL's keys for partial rollout, which stand for `max_staleness` here."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.config.schema.values import Size
from mindspeed_rl_port.errors import UserError, show

SPLITS = "partial_rollout_max_split"


def with_partial_rollout(rl: RLConfig, stated: Mapping[str, Any]) -> RLConfig:
    """A response that is written in up to N iterations lags by up to N - 1 versions."""
    if SPLITS in stated:
        staleness = _read(Size, stated, SPLITS, "a whole number, 1 or more") - 1
        if "max_staleness" in stated and rl.max_staleness != staleness:
            raise UserError(
                f"rl_config.{SPLITS}={staleness + 1} stands for max_staleness={staleness}, but "
                f"rl_config.max_staleness={rl.max_staleness}. Keep one, as with rl_config.{SPLITS}=null."
            )
        rl = rl.replace(max_staleness=staleness)
    if rl.max_staleness and is_on(stated, "guarantee_order", default=False):
        key = SPLITS if SPLITS in stated else "max_staleness"
        raise UserError(
            f"rl_config.guarantee_order=true cannot hold with rl_config.{key}={stated[key]}, which trains a "
            "short group ahead of an earlier long one. Set rl_config.guarantee_order=false."
        )
    return rl


def is_on(stated: Mapping[str, Any], key: str, default: bool) -> bool:
    """A switch that has no field. An environment variable gives "false" as text."""
    return bool(_read(bool, stated, key, "true or false")) if key in stated else default


def _read(kind: Any, stated: Mapping[str, Any], key: str, expected: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(stated[key])
    except ValidationError:
        raise UserError(f"rl_config.{key}={show(stated[key])}: should be {expected}.") from None
