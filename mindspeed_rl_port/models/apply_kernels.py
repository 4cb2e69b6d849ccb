"""Put a device's fused operations into a built model. Its parameters keep their names, shapes and shards."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor, nn

from mindspeed_rl_port.compat import fixes
from mindspeed_rl_port.devices.fused import FusedKernels, GroupedLinear, plain_swiglu
from mindspeed_rl_port.config.groups import parallel_sizes
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.fused_check import Widths, check_fused, with_optional
from mindspeed_rl_port.devices.select import Device
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.models.heads import LanguageHead
from mindspeed_rl_port.models.layers import RMSNorm
from mindspeed_rl_port.models.settings import training_dtype


def checked_kernels(role: RoleConfig, shape: Shape, device: Device) -> tuple[FusedKernels, list[str]]:
    """The forms that this role runs with, and notices about those that gave way."""
    fused, dtype, tp = device.fused(role), training_dtype(role), role.layout.tensor_model_parallel_size
    check_fused(fused, device.place, dtype)
    expert_tp = parallel_sizes(role, shape.layers)["expert_tensor_parallel_size"]
    mlps = {shape.dense_ffn // tp, shape.expert_ffn // expert_tp, shape.shared_experts * shape.expert_ffn // tp}
    widths = Widths(sorted(mlps - {0}), sorted({shape.heads // tp, shape.kv_heads // tp}), shape.rotary_dim)
    return with_optional(fused, device.optional(role), device.place, dtype, widths)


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
        elif isinstance(module, MLP) and fused.swiglu:
            # The one mode in which Megatron hands both halves to the activation.
            module.config.use_te_activation_func, module.activation_func = True, fused.swiglu
        elif isinstance(module, SequentialMLP) and fused.grouped_gemm and module.num_local_experts > 1:
            module.forward = partial(_grouped_experts, module, fused)
            for expert in module.local_experts:
                for linear in (expert.linear_fc1, expert.linear_fc2):
                    linear.forward = partial(getattr, linear, "weight")
    if fused.rotate:
        fixes.rotate_with(fused.rotate, block.config)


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
    multiply = partial(GroupedLinear.apply, fused.grouped_gemm, tokens_per_expert.tolist())
    hidden = (fused.swiglu or plain_swiglu)(_through(first, rows, multiply))
    return _through(second, (hidden * probs.unsqueeze(-1)).to(rows.dtype), multiply), None


def _through(linears: Sequence[Any], rows: Tensor, multiply: Callable[..., Tensor]) -> Tensor:
    # Each linear now returns its weight. Calling it is what makes Megatron wait for an overlapped gather.
    output = multiply(rows, *(linear() for linear in linears))
    factors = [linear.adapter() for linear in linears if hasattr(linear, "adapter")]
    if not any(factors):
        return output
    a, b = zip(*factors, strict=True)
    return output.add(multiply(multiply(rows, *a), *b), alpha=linears[0].adapter.scale)
