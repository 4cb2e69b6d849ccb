"""The learning rate as a function of progress, so that epochs and filtering cannot shift it."""

import math

from mindspeed_rl_port.config.schema.config import RoleConfig


def learning_rate(role: RoleConfig, iterations_done: float) -> float:
    """Megatron's schedules, at the start of a step. A part of an iteration counts as a fraction."""
    warmup = role.lr_warmup_fraction * role.train_iters
    if iterations_done < warmup:
        return role.lr * iterations_done / warmup
    decayed = (iterations_done - warmup) / (role.train_iters - warmup)
    match role.lr_decay_style:
        case "constant":
            return role.lr
        case "inverse-square-root":
            return max(role.min_lr, role.lr * math.sqrt(max(warmup, 1) / max(iterations_done, 1)))
        case "linear":
            left = 1 - decayed
        case "cosine":
            left = (1 + math.cos(math.pi * decayed)) / 2
    return role.min_lr + left * (role.lr - role.min_lr)
