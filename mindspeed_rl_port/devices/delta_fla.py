"""flash-linear-attention's forms of the delta kernel. It is imported only by a model that has a delta net."""

from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.delta_rule import Segments, chunked_rule
from mindspeed_rl_port.devices.fused import FusedKernels


def with_linear_attention(forms: FusedKernels) -> FusedKernels:
    """Adds them, if the package is installed."""
    if not find_spec("fla"):
        return forms
    return replace(forms, delta_convolution=convolution, delta_rule=rule, delta_norm=gated_norm)


def tuning_notices(kind: str, roles: Iterable[RoleConfig]) -> list[str]:
    """To be shown before the check of roles with delta nets, which would otherwise look like a hang."""
    notice = (
        "Checking flash-linear-attention's kernels. The first time for these head sizes, Triton tunes them "
        "for several minutes, and caches the result. Set fused_kernels=false to do without them."
    )
    wanted = any(role.kernels.fused_kernels is not False for role in roles)
    return [notice] if wanted and kind != "cpu" and find_spec("fla") else []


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
