"""GLM-4.7-Flash: DeepSeek-V3's layers. Its config can say in two ways which of them are dense."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

from mindspeed_rl_port.families.deepseek_v3 import DeepseekV3
from mindspeed_rl_port.families.shape import Fields

_TYPES = "mlp_layer_types"


def _dense_layers(fields: Fields) -> int:
    if types := fields.get(_TYPES):
        return len(list(takewhile("dense".__eq__, types)))
    first = fields.get("first_k_dense_replace")
    return 1 if first is None else int(first)


class Glm4MoeLite(DeepseekV3):
    model_type, model_class = "glm4_moe_lite", "Glm4MoeLiteForCausalLM"

    def __init__(self, fields: Fields) -> None:
        super().__init__({**fields, "first_k_dense_replace": _dense_layers(fields)})

    def tiny(self, tp: int) -> dict[str, Any]:
        return super().tiny(tp) | {_TYPES: None}

    @classmethod
    def field_problems(cls, fields: Fields) -> Iterable[str]:
        if "dense" in (fields.get(_TYPES) or ())[_dense_layers(fields) :]:
            yield f"{_TYPES} has a dense layer after a sparse one (only the first layers may be dense)"

    @classmethod
    def for_transformers(cls, fields: Fields) -> dict[str, Any]:
        """transformers reads only the list, and vLLM only the number, which is what GLM publishes."""
        dense, layers = _dense_layers(fields), range(fields.get("num_hidden_layers") or 0)
        types = ["dense" if layer < dense else "sparse" for layer in layers]
        return {**fields, "first_k_dense_replace": dense, _TYPES: types or None}
