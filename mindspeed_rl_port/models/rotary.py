"""RoPE from the layout's per-token positions and transformers' frequencies, for every family."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.models.packed import Packed


def frequencies_and_magnitude(hf: PreTrainedConfig, shape: Shape) -> tuple[Tensor, float]:
    rope = hf.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, shape.rotary_dim, 2, dtype=torch.float32) / shape.rotary_dim
        return 1.0 / rope["rope_theta"] ** exponents, 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf)


class Rotary(nn.Module):
    gives_magnitude = False  # for a family's attention that asks for it

    def __init__(self, hf: PreTrainedConfig, shape: Shape) -> None:
        super().__init__()
        frequencies, self.magnitude = frequencies_and_magnitude(hf, shape)
        self.frequencies = nn.Buffer(frequencies.repeat(2), persistent=False)

    def get_rotary_seq_len(self, *args: Any) -> Tensor:
        """Megatron passes the packed parameters last, and hands our result to forward()."""
        packed: Packed = args[-1]
        return packed.positions

    def forward(self, positions: Tensor, **unused: Any) -> Tensor | tuple[Tensor, float]:
        angles = positions[:, None, None].float() * self.frequencies
        return (angles, self.magnitude) if self.gives_magnitude else angles.unsqueeze(1)
