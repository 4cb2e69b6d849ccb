"""flash-linear-attention's forms of the delta kernel. It is imported only by a model that has a delta net."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from mindspeed_rl_port.devices.delta_rule import Segments, chunked_rule


def installed_forms() -> dict[str, Callable[..., Any]]:
    """By their fields in FusedKernels."""
    forms: dict[str, Callable[..., Any]] = {
        "delta_convolution": convolution,
        "delta_rule": rule,
        "delta_norm": gated_norm,
    }
    return forms if find_spec("fla") else {}


def convolution(rows: Tensor, weight: Tensor) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    return causal_conv1d(rows[None], weight.contiguous(), activation="silu")[0].squeeze(0)


def rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    initial: Tensor | None,
    segments: Segments,
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    inputs = query, key, value, log_decay, strength
    if value.dtype == torch.float32:  # which Triton would multiply in TF32
        return chunked_rule(*inputs, initial, segments)
    output, final = chunk_gated_delta_rule(
        *(x[None] for x in inputs),
        initial_state=initial,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=segments.offsets[0],
        cu_seqlens_cpu=segments.offsets[1],  # or it would wait for the device to read them
    )
    return output.squeeze(0), final


def gated_norm(rows: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(rows, gate, weight, None, eps=eps)
