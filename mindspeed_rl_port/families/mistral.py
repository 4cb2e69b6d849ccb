"""Mistral 7B, Mistral NeMo and Mistral Small. The first version has a window in every layer."""

from collections.abc import Iterator
from typing import Any

from mindspeed_rl_port.families.shape import Fields
from mindspeed_rl_port.families.windows import Windows


class Mistral(Windows):
    model_type, model_class = "mistral", "MistralForCausalLM"
    reads_layer_types = False

    @classmethod
    def field_problems(cls, fields: Fields) -> Iterator[str]:
        yield from super().field_problems(fields)
        if "layer_types" in fields:
            yield "layer_types (with it, transformers opens the folder as a ministral model)"

    @classmethod
    def fields_of_block(cls, block: Fields) -> dict[str, Any]:
        return super().fields_of_block(block) | {"sliding_window": None}
