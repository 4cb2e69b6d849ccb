"""Llama, and models of its form such as SmolLM2."""

from collections.abc import Iterable
from typing import ClassVar

from mindspeed_rl_port.families.shape import Fields, Shape


class Llama(Shape):
    model_type, model_class = "llama", "LlamaForCausalLM"
    fixed: ClassVar = {"attention_bias": False, "mlp_bias": False}

    @classmethod
    def block_problems(cls, block: Fields) -> Iterable[str]:
        hidden, heads = block["hidden_size"], block["num_attention_heads"]
        if hidden and heads and hidden % heads:
            yield f"hidden_size={hidden} must be a multiple of num_attention_heads={heads} in a llama model."
