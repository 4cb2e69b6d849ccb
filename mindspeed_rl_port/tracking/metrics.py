"""An iteration's throughput, under MindSpeed-RL's metric names."""

Metrics = dict[str, float]
_RATE_PHASES = {"e2e_tps": "timing/all", "update_tps": "timing/update", "vllm_tps": "timing/rollout"}


def throughput(metrics: Metrics) -> Metrics:
    """Prompt and response tokens of the trained samples, per second and rank."""
    if "train/samples" not in metrics:
        return {}
    tokens = (metrics["prompt_length/mean"] + metrics["response_length/mean"]) * metrics["train/samples"]
    per_rank = tokens / metrics["ranks"]
    return {name: per_rank / metrics[phase] for name, phase in _RATE_PHASES.items() if phase in metrics}


def trainers_idle_share(metrics: Metrics) -> Metrics:
    """Of the iteration, which it spent waiting for samples and their verifiers."""
    if "timing/rollout" not in metrics:
        return {}
    waited = metrics["timing/rollout"] + metrics.get("timing/rule_reward", 0.0)
    return {"idle/trainer": waited / metrics["timing/all"]}
