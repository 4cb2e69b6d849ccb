"""Ascend NPUs: torch-npu's kernels, and the patches that let stock Megatron run on them."""

import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.compiled_forms import COMPILED
from mindspeed_rl_port.devices.delta_fla import with_linear_attention
from mindspeed_rl_port.devices.fused import FusedKernels, plain_swiglu
from mindspeed_rl_port.devices.kernel import Gradients, Kernel, KernelInputs, Spans
from mindspeed_rl_port.devices.patches import keep_device_blocks_working, stand_in_for_cuda

BACKEND = "hccl"
NETWORK_ADVICE = (
    "Check HCCL_SOCKET_IFNAME, the firewall, and the NPUs' own links with hccn_tool. HCCL's log is in "
    "~/ascend/log."
)
MOST_BLOCKS, MOST_ROWS = 1024, 1_000_000  # in one attention call
_LANES = 8  # the kernel repeats each softmax statistic this many times


def why_absent() -> str | None:
    if find_spec("torch_npu") is None:
        return "torch-npu is not installed"
    try:
        available = import_module("torch_npu").npu.is_available()
    except (ImportError, OSError, RuntimeError) as error:
        return f"torch-npu does not load ({error}); source CANN's set_env.sh, and use the CPU build of torch"
    return None if available else "torch-npu sees no NPU (see npu-smi info and ASCEND_RT_VISIBLE_DEVICES)"


@functools.cache
def prepare() -> None:
    # torch's broadcast takes an NPU tensor for a CUDA one, and fails unless its device states a capability.
    os.environ.setdefault("TORCH_NPU_DEVICE_CAPABILITY", "8.0")
    keep_device_blocks_working()
    # Importing this points torch.cuda, .cuda() and "cuda" arguments at the NPU. It also resets the warning
    # filters and prints a banner.
    with warnings.catch_warnings(record=True):
        import_module("torch_npu.contrib.transfer_to_npu")
    npu = torch.get_device_module("npu")
    stand_in_for_cuda(npu.get_rng_state, npu.set_rng_state)


def kernel() -> Kernel:
    return FusionKernel()


@functools.cache
def _causal_mask(device: torch.device) -> Tensor:
    """The kernel stretches this one size over any length. True is hidden."""
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).to(device)


def _calls(query: Tensor, spans: Spans) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Query rows, key rows, and the arguments that forward and backward share."""
    for part, queries, keys in spans.split(MOST_BLOCKS, MOST_ROWS):
        shared = {
            "head_num": query.shape[1],
            "input_layout": "TND",
            "softmax_layout": "TND",  # otherwise the statistics come a sequence at a time, heads first
            "actual_seq_qlen": list(accumulate(part.query_lengths)),
            "actual_seq_kvlen": list(accumulate(part.key_lengths)),
            "atten_mask": _causal_mask(query.device) if spans.causal else None,  # no mode works without it
            "sparse_mode": 3 if spans.causal else 0,
        }
        if spans.window:  # a band, whose width leaves out the query's own key
            shared |= {"sparse_mode": 4, "pre_tockens": spans.window - 1, "next_tockens": 0}
        yield queries, keys, shared


def _joined(calls: list[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*calls, strict=True)]


class FusionKernel:
    def forward(self, blocks: KernelInputs) -> tuple[Tensor, Tensor]:
        query, key, value, spans, scale = blocks
        results = [
            torch.ops.npu.npu_fusion_attention(query[rows], key[seen], value[seen], scale=scale, **shared)[:3]
            for rows, seen, shared in _calls(query, spans)
        ]
        output, peak, total = _joined(results)
        return output, peak[..., 0] + total[..., 0].log()

    def backward(self, blocks: KernelInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        query, key, value, spans, scale = blocks
        # The kernel's probabilities are exp(score - max) / sum, so the merged lse is a max with a sum of 1.
        peak = lse.unsqueeze(-1).expand(-1, -1, _LANES).contiguous()
        results = [
            torch.ops.npu.npu_fusion_attention_grad(
                query[rows],
                key[seen],
                value[seen],
                grad[rows],
                softmax_max=peak[rows],
                softmax_sum=torch.ones_like(peak[rows]),
                attention_in=output[rows],
                scale_value=scale,
                **shared,
            )[:3]
            for rows, seen, shared in _calls(query, spans)
        ]
        d_query, d_key, d_value = _joined(results)
        return d_query, d_key, d_value


def honoured_keys(role: RoleConfig) -> tuple[str, ...]:
    return ("use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb", "moe_grouped_gemm")


def fused(role: RoleConfig) -> FusedKernels:
    return FusedKernels(
        norm=AscendRMSNorm if role.kernels.use_fused_rmsnorm else None,
        swiglu=swiglu if role.kernels.use_fused_swiglu else None,
        rotate=rotate if role.kernels.use_fused_rotary_pos_emb else None,
        grouped_gemm=AscendGemm() if role.kernels.moe_grouped_gemm else None,
    )


def optional(role: RoleConfig) -> FusedKernels:
    """torch-npu compiles through triton-ascend. Its own operators come first, where a key asks for them."""
    wanted = role.kernels.fused_kernels
    if not (find_spec("triton") if wanted is None else wanted):
        return FusedKernels(adam=wanted is None)
    taken = {field: None for field, form in vars(fused(role)).items() if form}
    return with_linear_attention(replace(COMPILED, adam=True, **taken))


class AscendRMSNorm(nn.RMSNorm):
    def forward(self, hidden: Tensor) -> Tensor:
        return torch.ops.npu.npu_rms_norm(hidden, self.weight, epsilon=self.eps)[0]


def swiglu(hidden: Tensor) -> Tensor:
    if not hidden.numel():  # an expert with no tokens, which the kernel refuses
        return plain_swiglu(hidden)
    return torch.ops.npu.npu_swiglu(hidden.contiguous(), dim=-1)


def rotate(hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.ops.npu.npu_rotary_mul(hidden, cos, sin, rotary_mode="half")


class AscendGemm:
    """The weights are stacked for each call and not kept, since a list of them may hold only 128."""

    def forward(self, rows: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor:
        return self._multiply(rows, torch.stack(list(weights)).mT, counts, cut_axis=0)

    def rows_gradient(self, grad: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor:
        return self._multiply(grad, torch.stack(list(weights)), counts, cut_axis=0)

    def weight_gradients(self, grad: Tensor, rows: Tensor, counts: list[int]) -> Tensor:
        return self._multiply(grad.T, rows, counts, cut_axis=2)

    @staticmethod
    def _multiply(left: Tensor, right: Tensor, counts: list[int], cut_axis: int) -> Tensor:
        """Axis 0 is the rows of `left`, and 2 is the one that is summed over."""
        ends = torch.tensor(list(accumulate(counts))).to(left.device, non_blocking=True)
        return torch.ops.npu.npu_grouped_matmul(
            [left], [right], group_list=ends, group_list_type=0, group_type=cut_axis, split_item=3
        )[0]
