"""Wrap a model in Megatron's data parallelism and optimizer."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import (
    DistributedOptimizer,
    MegatronOptimizer,
    OptimizerConfig,
    get_megatron_optimizer,
)
from torch import Tensor

from mindspeed_rl_port.compat.fixes import experts_in_order, report_accumulated
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.devices.fused import FusedKernels
from mindspeed_rl_port.engine.vector_gradients import VectorGradients
from mindspeed_rl_port.models.builder import PackedGPT
from mindspeed_rl_port.models.settings import training_dtype


class Master(NamedTuple):
    """What this rank's optimizer updates of a weight: all of it, or a range of its flattened values."""

    values: Tensor
    start: int
    adam: torch.optim.Optimizer


def make_trainable(
    chunks: Sequence[PackedGPT], role: RoleConfig, fused: FusedKernels
) -> tuple[list[DistributedDataParallel], MegatronOptimizer]:
    config, keys = chunks[0].config, role.optimizer
    reduction = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=keys.use_distributed_optimizer,
        overlap_grad_reduce=keys.overlap_grad_reduce,
        overlap_param_gather=keys.overlap_param_gather,
        bucket_size=keys.ddp_bucket_size,
    )
    whole = torch.nn.ModuleList(chunks)
    # Grouped experts can then see their weights, and their gradients, as one tensor.
    with experts_in_order(whole) if fused.grouped_gemm else nullcontext():
        replicas = [DistributedDataParallel(config, reduction, chunk) for chunk in chunks]
    report_accumulated(whole)
    vectors = VectorGradients()
    config.finalize_model_grads_func = partial(_sum_gradients, vectors)
    if keys.overlap_grad_reduce:
        no_sync = [replica.no_sync for replica in replicas]
        config.no_sync_func = no_sync if len(replicas) > 1 else no_sync[0]
    else:
        vectors.collect_from(whole)
    settings = OptimizerConfig(
        optimizer="adam",
        lr=keys.lr,
        weight_decay=keys.weight_decay,
        adam_beta1=keys.adam_beta1,
        adam_beta2=keys.adam_beta2,
        adam_eps=keys.adam_eps,
        clip_grad=keys.clip_grad,
        bf16=role.bf16,
        params_dtype=training_dtype(role),
        use_distributed_optimizer=keys.use_distributed_optimizer,
        overlap_param_gather=keys.overlap_param_gather,
    )
    optimizer = get_megatron_optimizer(settings, replicas, use_gloo_process_groups=False)
    for adam in (part.optimizer for part in optimizer.chained_optimizers):
        if isinstance(adam, torch.optim.AdamW):  # Megatron has no setting for these
            for options in (adam.defaults, *adam.param_groups):
                # torch's default on an accelerator, foreach, holds one more fp32 copy of every weight.
                options.update(fused=fused.adam, foreach=False)
    return replicas, optimizer


def masters_of(optimizer: MegatronOptimizer, weights: Sequence[Tensor]) -> dict[Tensor, Master]:
    """A weight in bf16 has a copy in fp32 as its master, and a weight in fp32 is its own."""
    masters = {}
    for part in optimizer.chained_optimizers:
        if part.is_stub_optimizer:
            continue
        if isinstance(part, DistributedOptimizer):
            held = chain(*part.model_float16_groups, *part.model_fp32_groups)
            values = chain(*part.shard_fp32_from_float16_groups, *part.shard_fp32_groups)
            for weight, own in zip(held, values, strict=True):
                start = part._get_model_param_range_map(weight)["param"].start
                masters[weight] = Master(own, start, part.optimizer)
        else:
            weight_of = {getattr(weight, "main_param", weight): weight for weight in weights}
            masters |= {weight_of[own]: Master(own, 0, part.optimizer) for own in part.get_parameters()}
    return masters


def take_step(optimizer: MegatronOptimizer, role: RoleConfig, lr: float) -> float:
    """Megatron's step, except that a gradient that is not finite changes nothing.

    Returns the gradient's norm before clipping, which is the same on all ranks.
    """
    keys = role.optimizer
    for group in optimizer.param_groups:
        # Megatron marks norms and biases as free of decay, and leaves applying that to its scheduler.
        group.update(lr=lr, weight_decay=keys.weight_decay * group["wd_mult"])
    optimizer.prepare_grads()
    norm = float(optimizer.get_grad_norm())
    if math.isfinite(norm):
        if 0 < keys.clip_grad < norm:
            weights = [weight for part in optimizer.chained_optimizers for weight in part.get_parameters()]
            torch.nn.utils.clip_grads_with_norm_(weights, keys.clip_grad, torch.tensor(norm))
        optimizer.step_with_ready_grads()
    return norm


def _sum_gradients(
    vectors: VectorGradients, replicas: list[DistributedDataParallel], num_tokens: Tensor, **groups: Any
) -> None:
    """Given no token count, Megatron does not divide by one."""
    vectors.flush()
    finalize_model_grads(replicas, None, **groups)
