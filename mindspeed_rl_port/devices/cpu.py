"""The CPU as a device: its kernels, and the patches that let Megatron run without CUDA."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.compiled_forms import COMPILED
from mindspeed_rl_port.devices.cpu_attention import CpuFlashKernel
from mindspeed_rl_port.devices.cpu_bf16_attention import CpuBf16Kernel
from mindspeed_rl_port.devices.cpu_layers import CpuRMSNorm, Rotate, SwiGLU
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.devices.host import fit_threads_to_quota, keep_freed_memory
from mindspeed_rl_port.devices.kernel import Kernel
from mindspeed_rl_port.devices.matmul import cpu_multiplies_bf16, matmul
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
    return CpuBf16Kernel() if cpu_multiplies_bf16() else CpuFlashKernel()


def honoured_keys(role: RoleConfig) -> tuple[str, ...]:
    return ()


def fused(role: RoleConfig) -> FusedKernels:
    return FusedKernels(norm=CpuRMSNorm, swiglu=SwiGLU.apply, rotate=Rotate.apply, adam=True)


def optional(role: RoleConfig) -> FusedKernels:
    """Only on request, since they need a C++ compiler."""
    return COMPILED if role.kernels.fused_kernels else FusedKernels()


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
        # Experts split by TP gather uneven row counts, which gloo refuses.
        (torch.distributed, "all_gather", _all_gather_unevenly),
        # Its linear layers multiply through these two, which are slow on most CPUs.
        (torch, "matmul", matmul),
        (Tensor, "matmul", matmul),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
    # Megatron wraps small functions in torch.compile, which on a CPU needs a compiler and gains nothing.
    torch.compiler.set_stance("force_eager")
