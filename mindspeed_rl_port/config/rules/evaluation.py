"""Rules about evaluation."""

from mindspeed_rl_port.config.criterion import criterion_of
from mindspeed_rl_port.config.rules.base import Violation, Violations, either
from mindspeed_rl_port.config.schema.config import Config


def best_metric(config: Config) -> Violations:
    k, metric = config.rl.eval_samples, criterion_of(config).metric
    kinds = ["loss", *["accuracy"] * (config.algorithm == "dpo")]
    if config.on_policy:
        kinds = ["score", "failed", "verifier", *[f"avg@{k}", f"pass@{k}"] * (k > 1)]
        kinds += ["reverse_kl"] * ("teacher" in config.roles)
    if metric.split("/")[1] not in kinds:
        fix = f"name {either(f'eval/{kind}' for kind in kinds)}, or a metric below one of those"
        fix += ". avg@k and pass@k need rl_config.eval_samples=k" * config.on_policy
        yield Violation(["metric_for_best_checkpoint"], f"Evaluation gives no {metric}", fix)
