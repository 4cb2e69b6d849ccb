"""The CPU as a device: its attention kernel, and the patches that let Megatron run without CUDA."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.compiled_forms import COMPILED
from mindspeed_rl_port.devices.cpu_layers import CpuRMSNorm, Rotate, SwiGLU
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.devices.host import fit_threads_to_quota, keep_freed_memory
from mindspeed_rl_port.devices.kernel import WINDOW_TILE, Gradients, Kernel, KernelInputs, Spans, visible
from mindspeed_rl_port.devices.matmul import matmul
from mindspeed_rl_port.devices.patches import keep_device_blocks_working, stand_in_for_cuda

BACKEND = "gloo"
NETWORK_ADVICE = "Set GLOO_SOCKET_IFNAME to an interface that joins the nodes."
_CPU = torch.device("cpu")


def why_absent() -> str | None:
    return None


def prepare() -> None:
    keep_freed_memory()
    fit_threads_to_quota()
    patch_for_cpu()


def kernel() -> Kernel:
    return CpuFlashKernel()


def honoured_keys(role: RoleConfig) -> tuple[str, ...]:
    return ()


def fused(role: RoleConfig) -> FusedKernels:
    return FusedKernels(norm=CpuRMSNorm, swiglu=SwiGLU.apply, rotate=Rotate.apply, adam=True)


def optional(role: RoleConfig) -> FusedKernels:
    """Only on request, since they need a C++ compiler."""
    return COMPILED if role.kernels.fused_kernels else FusedKernels()


def _batched(rows: Tensor, count: int) -> Tensor:
    """[count * length, heads, ...] as [count, heads, length, ...]."""
    return rows.unflatten(0, (count, -1)).transpose(1, 2)


@functools.lru_cache(8)
def _band(queries: int, keys: int, window: int) -> Tensor:
    return torch.where(visible(queries, keys, window, _CPU), 0.0, -torch.inf)


def _calls(spans: Spans) -> Iterator[tuple[int, slice, slice, dict[str, Any]]]:
    """A count of equal blocks, their query rows and key rows, and the arguments that say what each sees."""
    if not spans.window:
        yield from ((*run, {"is_causal": spans.causal}) for run in spans.runs())
        return
    for queries, keys in spans.tiles(lambda reach: WINDOW_TILE):
        mask = _band(queries.stop - queries.start, keys.stop - keys.start, spans.window)
        yield 1, queries, keys, {"is_causal": False, "attn_mask": mask}


class CpuFlashKernel:
    """torch's CPU flash attention has no variable-length form, so it runs once per run of equal blocks.

    It has no window either, so under one it runs once per tile, on the keys that the tile can see.
    It runs in fp32, since on small blocks its bf16 form is several times slower, even with bf16 arithmetic.
    """

    def forward(self, blocks: KernelInputs) -> tuple[Tensor, Tensor]:
        query, key, value, spans, scale = blocks
        output, lse = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        for count, queries, keys, masking in _calls(spans):
            inputs = (_batched(rows.float(), count) for rows in (query[queries], key[keys], value[keys]))
            results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *inputs, 0.0, scale=scale, **masking
            )
            for target, result in zip((output[queries], lse[queries]), results, strict=True):
                _batched(target, count).copy_(result)
        return output, lse

    def backward(self, blocks: KernelInputs, grad: Tensor, output: Tensor, lse: Tensor) -> Gradients:
        query, key, value, spans, scale = blocks
        d_query, write = query.new_empty(query.shape), Tensor.add_ if spans.window else Tensor.copy_
        d_key, d_value = (  # tiles share keys
            torch.zeros(key.shape) if spans.window else key.new_empty(key.shape) for _ in range(2)
        )
        for count, queries, keys, masking in _calls(spans):
            inputs = (grad[queries], query[queries], key[keys], value[keys], output[queries], lse[queries])
            results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(_batched(rows.float(), count) for rows in inputs), 0.0, scale=scale, **masking
            )
            _batched(d_query[queries], count).copy_(results[0])
            for target, result in zip((d_key[keys], d_value[keys]), results[1:], strict=True):
                write(_batched(target, count), result)
        return d_query, d_key, d_value


class _NoStream:
    """CPU work is synchronous, so there is never anything to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def wait_stream(self, stream: Any) -> None: ...
    def wait_event(self, event: Any) -> None: ...
    def synchronize(self) -> None: ...
    def record_event(self) -> "_NoStream":
        return self


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _host_sizes(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _all_gather_unevenly(
    outputs: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False
) -> Any:
    if all(output.shape == tensor.shape for output in outputs):
        return torch.distributed.distributed_c10d.all_gather(outputs, tensor, group, async_op)
    assert not async_op
    for rank, output in enumerate(outputs):
        if rank == torch.distributed.get_rank(group):
            output.copy_(tensor)
        torch.distributed.broadcast(output, group=group, group_src=rank)
    return None


@functools.cache
def patch_for_cpu() -> None:
    """Changes torch for the whole process. Only a worker calls it."""
    from megatron.core.transformer.moe import token_dispatcher

    keep_device_blocks_working()
    stand_in_for_cuda(torch.get_rng_state, torch.set_rng_state)
    patches: list[tuple[Any, str, Any]] = [
        # Megatron places buffers on current_device(), on a literal "cuda", and with .cuda().
        (torch.cuda, "current_device", lambda: _CPU),
        *((torch, name, _on_cpu(getattr(torch, name))) for name in ("zeros", "ones", "tensor")),
        (Tensor, "cuda", lambda tensor, *args, **kwargs: tensor),
        # It seeds the CUDA generator, and keeps one state of it for each kind of parallelism.
        (torch.cuda, "manual_seed", torch.default_generator.manual_seed),
        (torch.cuda, "get_rng_state", lambda *args, **kwargs: torch.get_rng_state()),
        # Pipelines and the MoE dispatcher synchronise streams.
        (torch.cuda, "synchronize", lambda *args: None),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "Stream", _NoStream),
        (torch.cuda, "current_stream", _NoStream),
        (torch.cuda, "stream", contextlib.nullcontext),
        # The dispatcher turns its split sizes into host integers only if they were on a GPU.
        (token_dispatcher, "maybe_move_tensor_to_cpu", _host_sizes),
        # Experts split by TP gather uneven row counts, which gloo refuses.
        (torch.distributed, "all_gather", _all_gather_unevenly),
        # Its linear layers multiply through these two, which crawl in bf16 on most CPUs.
        (torch, "matmul", matmul),
        (Tensor, "matmul", matmul),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
    # Megatron wraps small functions in torch.compile, which on a CPU needs a compiler and gains nothing.
    torch.compiler.set_stance("force_eager")
