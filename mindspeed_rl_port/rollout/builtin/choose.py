"""Choose each row's next token."""

import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.generation import SamplingConfig


def choose_tokens(log_probs: Tensor, uniforms: Tensor, sampling: SamplingConfig) -> Tensor:
    """Inverts each row's distribution at its own uniform number, so no row depends on its neighbours.

    The cuts apply in vLLM's order: min-p, top-k, top-p.
    """
    probs, ids = log_probs.exp(), None
    if sampling.min_p:
        probs.masked_fill_(probs < sampling.min_p * probs.amax(1, keepdim=True), 0)
    if 0 < sampling.top_k < probs.shape[1]:
        probs, ids = probs.topk(sampling.top_k)
    elif sampling.top_p < 1:
        probs, ids = probs.sort(descending=True)
    if sampling.top_p < 1:
        mass = probs.cumsum(1)
        probs.masked_fill_(mass - probs >= sampling.top_p * mass[:, -1:], 0)
    mass = probs.cumsum_(1)
    # With uniforms in (0, 1], the first place that reaches the target always has mass of its own.
    places = torch.searchsorted(mass, uniforms[:, None] * mass[:, -1:]).clamp_(max=mass.shape[1] - 1)
    return (places if ids is None else ids.gather(1, places))[:, 0]
