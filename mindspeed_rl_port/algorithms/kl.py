"""Per-token estimates of the KL divergence from the reference policy, and the control of its coefficient."""

from torch import Tensor

from mindspeed_rl_port.config.schema.rl import RLConfig


def kl_estimate(log_prob: Tensor, ref_log_prob: Tensor, form: str) -> Tensor:
    difference = log_prob - ref_log_prob
    match form:
        case "kl":
            return difference
        case "abs":
            return difference.abs()
        case "mse":
            return difference.square() / 2
    assert form == "low_var_kl"
    log_ratio = (-difference).clamp(-20, 20)
    return (log_ratio.expm1() - log_ratio).clamp(-10, 10)


def next_kl_coef(coef: float, measured_kl: float, samples: int, rl: RLConfig) -> float:
    if rl.kl_ctrl_type == "fixed":
        return coef
    error = min(max(measured_kl / rl.kl_target - 1, -0.2), 0.2)
    # A batch far above the horizon would turn the coefficient negative.
    return coef * max(1 + error * samples / rl.kl_horizon, 0.1)
