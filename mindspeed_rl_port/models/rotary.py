"""RoPE from the layout's per-token positions and transformers' frequencies, for every family."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mindspeed_rl_port.models.packed import Packed


def head_size(hf: PreTrainedConfig) -> int:
    """The rotated part of a head. Only MLA has another part."""
    size: int = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    return size


def _is_latent(hf: PreTrainedConfig) -> bool:
    return hasattr(hf, "kv_lora_rank")


def _frequencies_and_magnitude(hf: PreTrainedConfig) -> tuple[Tensor, float]:
    rope = hf.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_size(hf), 2, dtype=torch.float32) / head_size(hf)
        return 1.0 / rope["rope_theta"] ** exponents, 1.0
    scaled: tuple[Tensor, float] = ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf)
    return scaled


def softmax_scale(hf: PreTrainedConfig) -> float:
    if not _is_latent(hf):
        # YaRN lengthens whole queries and keys, which is the same as scaling their product.
        return _frequencies_and_magnitude(hf)[1] ** 2 / math.sqrt(head_size(hf))
    rope = hf.rope_parameters
    stretch = max(rope.get("factor") or 1, 1) if rope["rope_type"] != "default" else 1
    magnitude: float = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(stretch)
    return magnitude**2 / math.sqrt(hf.qk_head_dim)


class Rotary(nn.Module):
    def __init__(self, hf: PreTrainedConfig) -> None:
        super().__init__()
        self.latent = _is_latent(hf)
        frequencies, self.magnitude = _frequencies_and_magnitude(hf)
        self.frequencies = nn.Buffer(frequencies.repeat(2), persistent=False)

    def get_rotary_seq_len(self, *args: Any) -> Tensor:
        """Megatron passes the packed parameters last, and hands our result to forward()."""
        packed: Packed = args[-1]
        return packed.positions

    def forward(self, positions: Tensor, **unused: Any) -> Tensor | tuple[Tensor, float]:
        angles = positions[:, None, None].float() * self.frequencies
        return (angles, self.magnitude) if self.latent else angles.unsqueeze(1)
