"""Qwen3's dense models."""

from typing import ClassVar

from mindspeed_rl_port.families.windows import LateWindows


class Qwen3(LateWindows):
    model_type, model_class = "qwen3", "Qwen3ForCausalLM"
    fixed: ClassVar = {"attention_bias": False}
    qk_norm = True
