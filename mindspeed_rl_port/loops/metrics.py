"""What an iteration reports, under MindSpeed-RL's metric names."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from mindspeed_rl_port.agents.episodes import Episode

Metrics = dict[str, float]
_RATE_PHASES = {"e2e_tps": "timing/all", "update_tps": "timing/update", "vllm_tps": "timing/rollout"}


def spread(name: str, values: ArrayLike) -> Metrics:
    array = np.asarray(values, np.float64)
    return {
        f"{name}/mean": float(array.mean()),
        f"{name}/max": float(array.max()),
        f"{name}/min": float(array.min()),
    }


def batch_metrics(episodes: Sequence["Episode"], algorithm: str) -> Metrics:
    return {
        **spread(f"{'critic' if algorithm == 'ppo' else algorithm}/score", [e.reward for e in episodes]),
        **spread("response_length", [len(e.sample.response) for e in episodes]),
        **spread("prompt_length", [len(e.sample.prompt) for e in episodes]),
        "train/samples": len(episodes),
    }


def over_steps(steps: Sequence[Metrics], role: str) -> Metrics:
    """Means over an iteration's optimizer steps. Token counts add up, and are the actor's."""
    means = {name: fmean(step[name] for step in steps) for name in steps[0] if not name.startswith("tokens/")}
    counts = {name: sum(step[name] for step in steps) for name in steps[0] if name.startswith("tokens/")}
    return means | counts if role == "actor" else means


def throughput(metrics: Metrics) -> Metrics:
    """Prompt and response tokens of the trained samples, per second and rank."""
    if "train/samples" not in metrics:
        return {}
    tokens = (metrics["prompt_length/mean"] + metrics["response_length/mean"]) * metrics["train/samples"]
    return {
        name: tokens / metrics["ranks"] / metrics[phase]
        for name, phase in _RATE_PHASES.items()
        if phase in metrics
    }


def rollout_rows(episodes: Sequence["Episode"], limit: int | Literal["all"]) -> Iterator[dict[str, Any]]:
    for episode in episodes if limit == "all" else episodes[:limit]:
        yield {
            "group": episode.sample.group,
            "prompt_ids": episode.sample.prompt.tolist(),
            "response_ids": episode.sample.response.tolist(),
            "reward": episode.reward,
            "prompt": episode.prompt.text,
            "response": episode.text,
        }
