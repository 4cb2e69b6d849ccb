"""What a teacher makes of the policy's samples, in training and on held-out prompts."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mindspeed_rl_port.agents.episode import Group, as_samples
from mindspeed_rl_port.algorithms.advantages import Array
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.packing.sample import Floats, Sample
from mindspeed_rl_port.tracking.metrics import Metrics


def teacher_log_probs(teacher: Role, samples: Sequence[Sample]) -> list[Floats]:
    """The actor's embedding may be padded further. The teacher reads those ids as its own last one."""
    last = teacher.architecture.vocab_size - 1
    return teacher.infer(
        [replace(s, prompt=s.prompt.clip(max=last), response=s.response.clip(max=last)) for s in samples]
    )


def reverse_kl(sample: Sample) -> Array:
    """Each token's estimate of KL(policy || teacher), which can be negative."""
    return sample.targets["old_log_prob"].astype(np.float64) - sample.targets["teacher_log_prob"]


def held_out_kl(teacher: Role, groups: Sequence[Group]) -> Metrics:
    """The mean over sampled tokens. Its standard error is that of a ratio of two sums over prompts."""
    samples = as_samples([episode for group in groups for episode in group if episode.turns])
    pairs = zip(samples, teacher_log_probs(teacher, samples), strict=True)
    totals = [
        np.sum(sample.targets["sampler_log_prob"] - taught, dtype=np.float64) for sample, taught in pairs
    ]
    _, prompts = np.unique([sample.group for sample in samples], return_inverse=True)
    kl, tokens = (np.bincount(prompts, each) for each in (totals, [s.num_scored for s in samples]))
    metrics = {"eval/reverse_kl": (mean := float(kl.sum() / tokens.sum()))}
    if len(kl) > 1:
        deviation = np.std(kl - mean * tokens, ddof=1) / tokens.mean()
        metrics["eval/reverse_kl_stderr"] = float(deviation) / math.sqrt(len(kl))
    return metrics
