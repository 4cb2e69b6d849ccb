"""The learning rate as a function of progress, so that epochs and filtering cannot shift it."""

import math

from mindspeed_rl_port.config.schema.role import OptimizerConfig


def learning_rate(optimizer: OptimizerConfig, iterations_done: float, train_iters: int) -> float:
    """Megatron's schedules, at the start of a step. A part of an iteration counts as a fraction."""
    warmup = optimizer.lr_warmup_fraction * train_iters
    if iterations_done < warmup:
        return optimizer.lr * iterations_done / warmup
    decayed = (iterations_done - warmup) / (train_iters - warmup)
    match optimizer.lr_decay_style:
        case "constant":
            return optimizer.lr
        case "inverse-square-root":
            return max(optimizer.min_lr, optimizer.lr * math.sqrt(max(warmup, 1) / max(iterations_done, 1)))
        case "linear":
            left = 1 - decayed
        case "cosine":
            left = (1 + math.cos(math.pi * decayed)) / 2
    return optimizer.min_lr + left * (optimizer.lr - optimizer.min_lr)
