"""Qwen2 and Qwen2.5."""

from mindspeed_rl_port.families.windows import LateWindows


class Qwen2(LateWindows):
    model_type, model_class = "qwen2", "Qwen2ForCausalLM"
    qkv_bias = True
