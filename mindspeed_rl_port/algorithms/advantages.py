"""Advantages, in float64, over the whole batch."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.errors import UserError

Array = NDArray[np.float64]


def _centred(rewards: Array) -> Array:
    """Exactly zero for equal rewards, whose mean can differ from them by rounding."""
    return rewards - rewards.mean() if np.ptp(rewards) else np.zeros_like(rewards)


# Each takes the rewards of one group of two or more.
_GROUP_ESTIMATORS: dict[str, Callable[[Array], ArrayLike]] = {
    "group_norm": lambda rewards: _centred(rewards) / (rewards.std(ddof=1) + 1e-6),
    "dr_grpo": _centred,
    "rloo": lambda rewards: _centred(rewards) * len(rewards) / (len(rewards) - 1),
}


def group_advantages(rewards: Array, estimator: str) -> Array:
    """One advantage per response of a group."""
    if estimator in _GROUP_ESTIMATORS and len(rewards) == 1:
        return np.zeros(1)  # the others' verifiers failed, so there is nothing to compare with
    estimate = _GROUP_ESTIMATORS.get(estimator) or load_function(estimator)
    advantages = np.asarray(estimate(rewards.copy()), np.float64)
    if advantages.shape != rewards.shape or not np.isfinite(advantages).all():
        raise UserError(
            f"rl_config.adv_estimator: {estimator} must return one finite number per reward. "
            f"For {rewards.tolist()} it returned {advantages.tolist()}."
        )
    return advantages


def gae(token_rewards: Sequence[Array], values: Sequence[Array], gamma: float, lam: float) -> list[Array]:
    """Generalised advantage estimates, with a value of zero after each response's last token."""
    lengths = np.array([len(rewards) for rewards in token_rewards])
    ends = np.cumsum(lengths)
    advantages = np.concatenate(
        [r + gamma * np.append(v[1:], 0.0) - v for r, v in zip(token_rewards, values, strict=True)]
    )
    for back in range(2, lengths.max() + 1):  # all responses at once, from their ends
        at = ends[lengths >= back] - back
        advantages[at] += gamma * lam * advantages[at + 1]
    return np.split(advantages, ends[:-1])


def whiten(advantages: Sequence[Array]) -> list[Array]:
    every = np.concatenate(advantages)
    mean, variance = every.mean(), every.var(ddof=1) if len(every) > 1 else 0.0
    return [(response - mean) / np.sqrt(variance + 1e-8) for response in advantages]


def overlong_penalty(length: int, limit: int, buffer: int, factor: float) -> float:
    """Grows from 0 to `factor` over the last `buffer` tokens below the limit."""
    return factor * min(max((length - (limit - buffer)) / buffer, 0.0), 1.0)
