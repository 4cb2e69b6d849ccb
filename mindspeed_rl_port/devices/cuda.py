"""NVIDIA GPUs: torch's own variable-length flash attention, and Transformer Engine where it is installed."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.compiled_forms import COMPILED
from mindspeed_rl_port.devices.delta_fla import with_linear_attention
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.devices.grouped import TorchGemm
from mindspeed_rl_port.devices.kernel import Gradients, Kernel, KernelInputs, Spans
from mindspeed_rl_port.devices.tiled import TiledKernel
from mindspeed_rl_port.errors import UserError

BACKEND = "nccl"
NETWORK_ADVICE = (
    "Check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and the firewall. With NCCL_DEBUG=INFO, the ranks' logs show the "
    "route that NCCL chose."
)
FLASH_DTYPES = (torch.bfloat16, torch.float16)
LARGEST_FLASH_HEAD = 256


def why_absent() -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is not a CUDA build"
    # Unlike is_available(), counting does not start the driver, which a controller has no use for.
    if not torch.cuda.device_count():
        return "torch sees no GPU (see nvidia-smi and CUDA_VISIBLE_DEVICES)"
    return None


def prepare() -> None:
    """Megatron is written for this device."""


def kernel() -> Kernel:
    return CudaFlashKernel() if torch.cuda.get_device_capability() >= (8, 0) else TiledKernel()


def _aligned(rows: Tensor) -> Tensor:
    """Flash attention loads 8 channels at a time. Zeros change no score and no output."""
    spare = -rows.shape[2] % 8
    if spare:
        return nn.functional.pad(rows, (0, spare)).contiguous()
    # The values are a view of the fused projection, which it can read in place.
    is_readable = rows.stride(2) == 1 and not any(n % 8 for n in (*rows.stride()[:2], rows.storage_offset()))
    return rows if is_readable and all(rows.stride()) else rows.contiguous()


def _bounds(spans: Spans, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    # A longest query of 1 would take a decoding path, which regroups the heads and their log-sum-exp.
    return *spans.offsets(device), max(2, *spans.query_lengths), max(spans.key_lengths)


def _masking(spans: Spans) -> dict[str, int]:
    """The left size leaves out the query's own key."""
    band = {"window_size_left": spans.window - 1, "window_size_right": 0} if spans.window else {}
    return {"is_causal": spans.causal, **band}


def _flash_takes(query: Tensor) -> bool:
    return query.dtype in FLASH_DTYPES and query.shape[2] <= LARGEST_FLASH_HEAD


class CudaFlashKernel(TiledKernel):
    """Calls the aten operators, since torch's varlen_attn drops the log-sum-exp's gradient."""

    def forward(self, blocks: KernelInputs) -> tuple[Tensor, Tensor]:
        query, key, value, spans, scale = blocks
        if not _flash_takes(query):
            return super().forward(blocks)
        inputs, bounds = map(_aligned, (query, key, value)), _bounds(spans, query.device)
        output, lse, *_ = torch.ops.aten._flash_attention_forward(
            *inputs, *bounds, dropout_p=0.0, return_debug_mask=False, scale=scale, **_masking(spans)
        )
        return output[..., : query.shape[2]], lse.T

    def backward(self, blocks: KernelInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        query, key, value, spans, scale = blocks
        if not _flash_takes(query):
            return super().backward(blocks, grad, output, lse)
        grads = torch.ops.aten._flash_attention_backward(
            *map(_aligned, (grad, query, key, value, output)),
            lse.T.contiguous(),  # read as raw [heads, rows] memory, whatever its strides
            *_bounds(spans, query.device),
            dropout_p=0.0,
            rng_state=query.new_empty(2, dtype=torch.uint64),  # only dropout reads these two
            unused=query.new_empty(0),
            scale=scale,
            **_masking(spans),
        )
        d_query, d_key, d_value = (part[..., : query.shape[2]] for part in grads)
        return d_query, d_key, d_value


def _uses_transformer_engine(role: RoleConfig) -> bool:
    if role.kernels.transformer_impl == "auto":
        return find_spec("transformer_engine") is not None
    return role.kernels.transformer_impl == "transformer_engine"


def honoured_keys(role: RoleConfig) -> tuple[str, ...]:
    return "transformer_impl", "moe_grouped_gemm"


def fused(role: RoleConfig) -> FusedKernels:
    """Megatron takes Transformer Engine's Adam by itself, whenever it can import it."""
    if not _uses_transformer_engine(role):
        return FusedKernels(adam=True)
    try:
        from transformer_engine.pytorch import RMSNorm
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(
            f"transformer_impl={role.kernels.transformer_impl}, but Transformer Engine does not load: "
            f"{error}. Install the version in docs/devices.md, or set "
            "megatron_training.transformer_impl=local."
        ) from error
    from megatron.core.extensions.transformer_engine import TEColumnParallelLinear, TERowParallelLinear

    return FusedKernels(
        norm=RMSNorm,
        linears=(TEColumnParallelLinear, TERowParallelLinear),
        grouped_gemm=TransformerEngineGemm() if role.kernels.moe_grouped_gemm else None,
    )


def optional(role: RoleConfig) -> FusedKernels:
    every = with_linear_attention(replace(COMPILED, add_product=_add_product, fp32_product=_fp32_product))
    ours = FusedKernels() if role.kernels.fused_kernels is False else every
    grouped = role.kernels.moe_grouped_gemm and not _uses_transformer_engine(role)
    return replace(ours, grouped_gemm=TorchGemm() if grouped else None)


def _add_product(rows: Tensor, grad: Tensor, total: Tensor) -> None:
    """cuBLAS adds its fp32 sums to the total, with no rounding in between."""
    torch.addmm(total, grad.T, rows, out_dtype=torch.float32, out=total)


def _fp32_product(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(rows, weight.T, out_dtype=torch.float32)


class TransformerEngineGemm:
    """It is column-major, so the operands and the layout's letters are swapped."""

    def forward(self, rows: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor:
        output = rows.new_empty(len(rows), len(weights[0]))
        self._multiply(rows.split(counts), weights, [output], counts, "TN")
        return output

    def rows_gradient(self, grad: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor:
        d_rows = grad.new_empty(len(grad), weights[0].shape[1])
        self._multiply(grad.split(counts), weights, [d_rows], counts, "NN")
        return d_rows

    def weight_gradients(self, grad: Tensor, rows: Tensor, counts: list[int]) -> Tensor:
        d_weights = grad.new_empty(len(counts), grad.shape[1], rows.shape[1])
        self._multiply(grad.split(counts), rows.split(counts), list(d_weights), counts, "NT")
        return d_weights

    @staticmethod
    def _multiply(
        left: Sequence[Tensor], right: Sequence[Tensor], outputs: list[Tensor], counts: list[int], layout: str
    ) -> None:
        from transformer_engine.pytorch.cpp_extensions import general_grouped_gemm

        general_grouped_gemm(
            list(right),
            list(left),
            outputs,
            quantization_params=[None] * len(counts),
            out_dtype=outputs[0].dtype,
            layout=layout,
            m_splits=counts,
            grad=layout != "TN",
            single_output=layout != "NT",
        )
