"""Put a device's fused operations into a built model. Its parameters keep their names, shapes and shards."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import Any

from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn

from mindspeed_rl_port.compat import fixes
from mindspeed_rl_port.config.groups import parallel_sizes
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.copies import plain_sum_rows
from mindspeed_rl_port.devices.delta_kernel import DeltaKernel
from mindspeed_rl_port.devices.fused import FusedKernels, plain_swiglu, plain_weighted_swiglu
from mindspeed_rl_port.devices.fused_check import Widths, check_fused, with_optional
from mindspeed_rl_port.devices.grouped import GroupedLinear
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.models import dispatch
from mindspeed_rl_port.models.clamped_experts import ClampedExperts
from mindspeed_rl_port.models.delta_net import DeltaNet
from mindspeed_rl_port.models.heads import LanguageHead
from mindspeed_rl_port.models.layers import CoreAttention, RMSNorm
from mindspeed_rl_port.models.settings import training_dtype


def checked_kernels(role: RoleConfig, shape: Shape, device: Device) -> tuple[FusedKernels, list[str]]:
    """The forms that this role runs with, and notices about those that gave way."""
    fused, dtype, tp = device.fused(role), training_dtype(role), role.layout.tensor_model_parallel_size
    check_fused(fused, device.place, dtype)
    optional = device.optional(role)
    sizes = parallel_sizes(role, shape.layers)
    expert = shape.expert_ffn // sizes["expert_tensor_parallel_size"]
    grouped = (fused.grouped_gemm or optional.grouped_gemm) and shape.experts > sizes[
        "expert_model_parallel_size"
    ]
    mlps = {shape.dense_ffn // tp, shape.shared_ffn // tp, 0 if grouped else expert}
    widths = Widths(
        mlps=sorted(mlps - {0}),
        heads=sorted({shape.heads // tp, shape.kv_heads // tp}),
        rotary=shape.rotary_dim,
        attention=(ceil(shape.heads / tp / role.layout.ulysses_size), shape.head_dim),
        experts=[expert] if grouped else [],
        hidden=shape.hidden,
        top_k=shape.top_k,
        routed=shape.experts,
        deltas=[shape.delta.share(tp).share(role.layout.context_parallel_size)] if shape.delta else [],
    )
    return with_optional(fused, optional, device.place, dtype, widths)


def fuse(chunk: GPTModel, fused: FusedKernels) -> None:
    """Before the weights are filled in."""
    block = chunk.decoder
    if chunk.post_process and isinstance(chunk.output_layer, LanguageHead):
        chunk.output_layer.softmax = fused.softmax
    for path, module in list(block.named_modules()):
        if isinstance(module, RMSNorm) and fused.norm:
            norm = fused.norm(len(module.weight), eps=module.eps, dtype=module.weight.dtype)
            norm.weight.sequence_parallel = block.config.sequence_parallel  # type: ignore[union-attr]
            block.set_submodule(path, norm)
        elif isinstance(module, ColumnParallelLinear | RowParallelLinear):
            if fused.linears and not module.is_expert:
                block.set_submodule(path, _rebuilt(module, *fused.linears))
            elif fused.add_product:
                fixes.accumulate_with(fused.add_product, module)
        elif isinstance(module, CoreAttention) and fused.merge:
            module.merge = fused.merge
        elif isinstance(module, DeltaNet):
            module.kernel = DeltaKernel.of(fused)
        elif isinstance(module, MoELayer):
            dispatch.install(module, fused.sum_rows or plain_sum_rows)
            module.router.use(fused)
        elif isinstance(module, MLP) and fused.swiglu:
            # The one mode in which Megatron hands both halves to the activation.
            module.config.use_te_activation_func, module.activation_func = True, fused.swiglu
        elif isinstance(module, SequentialMLP | ClampedExperts) and fused.grouped_gemm:
            _group(module, fused)
    if fused.rotate:
        fixes.rotate_with(fused.rotate, block.config)


def _group(experts: Any, fused: FusedKernels) -> None:
    if experts.num_local_experts == 1:
        return
    if isinstance(experts, ClampedExperts):
        experts.multiply = partial(_through, fused)
    else:
        experts.forward = partial(_grouped_experts, experts, fused)
    for expert in experts.local_experts:
        for linear in (expert.linear_fc1, expert.linear_fc2):
            linear.forward = partial(getattr, linear, "weight")


def runs_grouped(module: nn.Module) -> bool:
    return getattr(module.forward, "func", None) is _grouped_experts


def _rebuilt(
    stock: ColumnParallelLinear | RowParallelLinear,
    column: Callable[..., nn.Module],
    row: Callable[..., nn.Module],
) -> nn.Module:
    is_column = isinstance(stock, ColumnParallelLinear)
    build = partial(column, gather_output=False) if is_column else partial(row, input_is_parallel=True)
    return build(
        stock.input_size,
        stock.output_size,
        config=stock.config,
        init_method=stock.config.init_method,
        bias=stock.bias is not None,
        skip_bias_add=stock.skip_bias_add,
        is_expert=False,
        tp_group=stock.tp_group,
    )


def _grouped_experts(
    experts: SequentialMLP, fused: FusedKernels, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor
) -> tuple[Tensor, None]:
    first, second = zip(*((e.linear_fc1, e.linear_fc2) for e in experts.local_experts), strict=True)
    counts = tokens_per_expert.tolist()
    activate = fused.weighted_swiglu or partial(plain_weighted_swiglu, swiglu=fused.swiglu or plain_swiglu)
    return _through(fused, second, activate(_through(fused, first, rows, counts), probs), counts), None


def _through(fused: FusedKernels, linears: Sequence[Any], rows: Tensor, counts: list[int]) -> Tensor:
    multiply: Callable[..., Tensor] = partial(
        GroupedLinear.apply, fused.grouped_gemm, counts, bool(fused.add_product)
    )
    # Each linear now returns its weight. Calling it is what makes Megatron wait for an overlapped gather.
    # It gathers the last expert first, since the experts lie in order in a buffer that it reads backwards.
    output = multiply(rows, *reversed([linear() for linear in reversed(linears)]))
    factors = [linear.adapter() for linear in linears if hasattr(linear, "adapter")]
    if not any(factors):
        return output
    a, b = zip(*factors, strict=True)
    return output.add(multiply(multiply(rows, *a), *b), alpha=linears[0].adapter.scale)
