"""The parts of flash-linear-attention 0.6 that we use, token by token, with its rules for shapes."""

from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType

import torch
from torch import nn

from simulator.vendors.flash import CALLS


def causal_conv1d(x, weight, activation=None):
    CALLS["fla convolution"] += 1
    assert x.ndim == 3 and activation == "silu"
    windows = nn.functional.pad(x.float(), (0, 0, weight.shape[1] - 1, 0)).unfold(1, weight.shape[1], 1)
    return nn.functional.silu((windows * weight).sum(-1)).to(x.dtype), None


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    *,
    initial_state,
    output_final_state,
    use_qk_l2norm_in_kernel,
    cu_seqlens,
    cu_seqlens_cpu,
):
    CALLS["fla rule"] += 1
    assert len(q) == 1 and beta.shape == g.shape == v.shape[:3] and cu_seqlens.device == q.device
    assert output_final_state and use_qk_l2norm_in_kernel and cu_seqlens_cpu[-1] == q.shape[1]
    if initial_state is None:
        initial_state = g.new_zeros(len(cu_seqlens) - 1, v.shape[2], k.shape[3], v.shape[3])
    assert initial_state.dtype == torch.float32
    place, dtype = q.device, q.dtype
    q, k, v, g, beta = (x[0].float().cpu() for x in (q, k, v, g, beta))  # far quicker than the simulator
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1).unsqueeze(2) for x in (q, k))
    outputs, finals = [], []
    for (start, end), state in zip(pairwise(cu_seqlens_cpu.tolist()), initial_state.cpu(), strict=True):
        for t in range(start, end):
            state = state * g[t].exp()[:, None, None]
            state = state + k[t].mT @ (beta[t][:, None, None] * (v[t][:, None] - k[t] @ state))
            outputs.append((q[t] @ state)[:, 0] * k.shape[-1] ** -0.5)
        finals.append(state)
    return torch.stack(outputs)[None].to(place, dtype), torch.stack(finals).to(place)


def rms_norm_gated(x, g, weight, bias, eps=1e-6):
    CALLS["fla norm"] += 1
    assert x.shape == g.shape and bias is None
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * scale * weight * nn.functional.silu(g.float())).to(x.dtype)


def modules(rule=chunk_gated_delta_rule):
    """For sys.modules."""
    contents = {
        "fla": {},
        "fla.modules.causal_conv1d": {"causal_conv1d": causal_conv1d},
        "fla.modules.norm.fused_norm_gate": {"rms_norm_gated": rms_norm_gated},
        "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": rule},
    }
    made = {name: ModuleType(name) for name in contents}
    for name, module in made.items():
        vars(module).update(contents[name], __spec__=ModuleSpec(name, None))
    return made
