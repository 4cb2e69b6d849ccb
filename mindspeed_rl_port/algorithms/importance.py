"""The trainer's probabilities against the sampler's: the weights that correct a loss, and their metrics.

A `gap` is the trainer's log-prob before the iteration's first step, less the sampler's. The target `is_stale`
marks the tokens that older weights drew, and is absent from a batch that has none.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.rl import RLConfig

_OF_CURRENT_TOKENS = ("rollout/logprob_error", "rollout/logprob_gap")
_MEAN_SQUARE = "importance/mean_square"


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-20, 20).exp()


def importance_weights(gap: Tensor, share: Tensor, rl: RLConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's weight, and the sums for the metrics. The range applies to the ratio before the cap."""
    ratio = ratio_of(gap)
    weights, sums = ratio, {}
    if rl.importance_sampling_range:
        low, high = rl.importance_sampling_range
        is_masked = (ratio < low) | (ratio > high)
        weights = weights.masked_fill(is_masked, 0)
        sums["importance/masked"] = (share * is_masked).sum()
    if cap := rl.importance_sampling_cap:
        sums["importance/truncated"] = (share * (weights > cap)).sum()
        weights = weights.clamp(max=cap)
    sums |= {"importance/mean": (share * weights).sum(), _MEAN_SQUARE: (share * weights.square()).sum()}
    return weights, sums


def sampler_disagreement(gap: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Sums over the current version's tokens. A stale token's gap is mostly what training has changed."""
    share, distance = targets["share"], gap.abs()
    if "is_stale" in targets:
        is_current = targets["is_stale"] == 0
        share, distance = share * is_current, torch.where(is_current, distance, 0)
    return {
        "rollout/logprob_error": (share * distance.exp()).sum(),
        "rollout/logprob_gap": (share * distance).sum(),
    }


def step_metrics(sums: Mapping[str, float], current_share: float) -> dict[str, float]:
    """From a whole step's sums, since a quotient cannot be added up over micro-batches."""
    metrics = {name: value for name, value in sums.items() if name not in _OF_CURRENT_TOKENS}
    if current_share:
        metrics |= {name: sums[name] / current_share for name in _OF_CURRENT_TOKENS if name in sums}
    if (mean_square := metrics.pop(_MEAN_SQUARE, None)) is not None:
        metrics["importance/ess"] = mean_square and metrics["importance/mean"] ** 2 / mean_square
    return metrics
