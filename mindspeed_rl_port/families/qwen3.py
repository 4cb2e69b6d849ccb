"""Qwen3's dense models."""

from typing import ClassVar

from mindspeed_rl_port.families.shape import Shape


class Qwen3(Shape):
    model_type, model_class = "qwen3", "Qwen3ForCausalLM"
    fixed: ClassVar = {"attention_bias": False, "use_sliding_window": False}
    qk_norm = True
