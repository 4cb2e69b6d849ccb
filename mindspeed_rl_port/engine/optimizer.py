"""Wrap a model in Megatron's data parallelism and optimizer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.models.builder import PackedGPT
from mindspeed_rl_port.models.settings import training_dtype


def make_trainable(
    chunks: Sequence[PackedGPT], role: RoleConfig, fused_adam: bool
) -> tuple[list[DistributedDataParallel], MegatronOptimizer]:
    config = chunks[0].config
    reduction = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=role.optimizer.use_distributed_optimizer,
        overlap_grad_reduce=role.optimizer.overlap_grad_reduce,
        overlap_param_gather=role.optimizer.overlap_param_gather,
        bucket_size=role.optimizer.ddp_bucket_size,
    )
    replicas = [DistributedDataParallel(config, reduction, chunk) for chunk in chunks]
    config.finalize_model_grads_func = _sum_gradients
    if role.optimizer.overlap_grad_reduce:
        no_sync = [replica.no_sync for replica in replicas]
        config.no_sync_func = no_sync if len(replicas) > 1 else no_sync[0]
    settings = OptimizerConfig(
        optimizer="adam",
        lr=role.optimizer.lr,
        weight_decay=role.optimizer.weight_decay,
        adam_beta1=role.optimizer.adam_beta1,
        adam_beta2=role.optimizer.adam_beta2,
        adam_eps=role.optimizer.adam_eps,
        clip_grad=role.optimizer.clip_grad,
        bf16=role.bf16,
        params_dtype=training_dtype(role),
        use_distributed_optimizer=role.optimizer.use_distributed_optimizer,
        overlap_param_gather=role.optimizer.overlap_param_gather,
    )
    optimizer = get_megatron_optimizer(settings, replicas, use_gloo_process_groups=False)
    for adam in (part.optimizer for part in optimizer.chained_optimizers):
        if isinstance(adam, torch.optim.AdamW):  # Megatron has no setting for these
            for options in (adam.defaults, *adam.param_groups):
                # torch's default on an accelerator, foreach, holds one more fp32 copy of every weight.
                options.update(fused=fused_adam, foreach=False)
    return replicas, optimizer


def take_step(optimizer: MegatronOptimizer, role: RoleConfig, lr: float) -> float:
    """Megatron's step, except that a gradient that is not finite changes nothing. All ranks see one norm."""
    for group in optimizer.param_groups:
        # Megatron marks norms and biases as free of decay, and leaves applying that to its scheduler.
        group.update(lr=lr, weight_decay=role.optimizer.weight_decay * group["wd_mult"])
    optimizer.prepare_grads()
    norm = float(optimizer.get_grad_norm())
    if math.isfinite(norm):
        weights = [weight for part in optimizer.chained_optimizers for weight in part.get_parameters()]
        if 0 < role.optimizer.clip_grad < norm:
            torch.nn.utils.clip_grads_with_norm_(weights, role.optimizer.clip_grad, torch.tensor(norm))
        optimizer.step_with_ready_grads()
    return norm


def _sum_gradients(replicas: list[DistributedDataParallel], num_tokens: Tensor, **groups: Any) -> None:
    """Given no token count, Megatron does not divide by one."""
    finalize_model_grads(replicas, None, **groups)
