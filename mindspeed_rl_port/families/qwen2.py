"""Qwen2 and Qwen2.5."""

from typing import ClassVar

from mindspeed_rl_port.families.shape import Shape


class Qwen2(Shape):
    model_type, model_class = "qwen2", "Qwen2ForCausalLM"
    fixed: ClassVar = {"use_sliding_window": False}
    qkv_bias = True
