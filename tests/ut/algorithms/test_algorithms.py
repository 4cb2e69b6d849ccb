"""Advantages, KL forms, schedules and loss variants, against values worked out apart from the code."""

import math

import numpy as np
import pytest
import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from mindspeed_rl_port.algorithms.advantages import group_advantages, overlong_penalty
from mindspeed_rl_port.algorithms.importance import step_metrics
from mindspeed_rl_port.algorithms.kl import kl_estimate
from mindspeed_rl_port.algorithms.losses import dpo_loss, policy_loss
from mindspeed_rl_port.algorithms.schedule import learning_rate
from mindspeed_rl_port.algorithms.tokens import Tokens
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.config.schema.role import OptimizerConfig


@pytest.mark.parametrize("estimator", ["group_norm", "dr_grpo", "rloo"])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [1e9 + 0.1] * 7, [0.35]])
def test_equal_rewards_give_exactly_zero(estimator, rewards):
    assert group_advantages(np.array(rewards), estimator).tolist() == [0] * len(rewards)


@pytest.mark.parametrize(
    ("estimator", "rewards", "expected"),
    [
        ("rloo", [0.35] * 7 + [0], [0.05] * 7 + [-0.35]),
        ("dr_grpo", [1, 0, 0, 0], [0.75, -0.25, -0.25, -0.25]),
        ("group_norm", [1, 0, 0, 0], [1.5, -0.5, -0.5, -0.5]),
        ("group_norm", [1.0, 1.00001], [-0.6195, 0.6195]),  # 5e-6 / (7.071e-6 + 1e-6)
    ],
)
def test_group_advantages(estimator, rewards, expected):
    assert group_advantages(np.array(rewards, float), estimator) == pytest.approx(expected, rel=1e-4)


def test_overlong_penalty():
    assert [overlong_penalty(length, 10, 4, 0.5) for length in (1, 6, 7, 10, 12)] == [0, 0, 0.125, 0.5, 0.5]


@pytest.mark.parametrize(
    ("form", "expected"),
    [("kl", [1, -30]), ("abs", [1, 30]), ("mse", [0.5, 450]), ("low_var_kl", [1 / math.e, 10])],
)
def test_kl_forms(form, expected):
    assert kl_estimate(torch.tensor([-1.0, -31]), torch.tensor([-2.0, -1]), form).tolist() == pytest.approx(
        expected
    )


@pytest.mark.parametrize("style", ["constant", "linear", "cosine", "inverse-square-root"])
def test_schedules_are_megatrons(style):
    settings = OptimizerConfig(lr=1.0, min_lr=0.1, lr_warmup_fraction=0.2, lr_decay_style=style)
    optimizer = torch.optim.SGD([torch.zeros(1)])
    megatron = OptimizerParamScheduler(optimizer, 0.0, 1.0, 0.1, 4, 20, style, 0.0, 0.0, 20, "constant")
    for done in range(20):
        assert learning_rate(settings, done, 20) == pytest.approx(optimizer.param_groups[0]["lr"])
        megatron.step(1)


def slope(ratio, advantage, sampler_gap=0.0, **settings):
    """The derivative of one token's loss by its log-prob."""
    log_prob = torch.tensor([math.log(ratio) - 3], requires_grad=True)
    values = {
        "old_log_prob": -3,
        "sampler_log_prob": -3 - sampler_gap,
        "advantage": advantage,
        "weight": 1,
        "share": 1,
    }
    targets = {name: torch.tensor([float(value)]) for name, value in values.items()}
    tokens = Tokens(log_prob, torch.zeros(1), torch.tensor([1]), targets)
    policy_loss(tokens, RLConfig(**settings), kl_coef=0)["loss"].backward()
    return log_prob.grad.item()


def test_variants_of_the_clipped_loss():
    assert [slope(ratio, 1) for ratio in (0.5, 1.1, 1.3)] == pytest.approx([-0.5, -1.1, 0])
    assert [slope(ratio, -1) for ratio in (0.5, 1.1, 5)] == pytest.approx([0, 1.1, 5])
    assert [slope(ratio, -1, clip_ratio_dual=3) for ratio in (2, 5)] == pytest.approx([2, 0])
    assert [slope(ratio, 1, policy_loss="cispo") for ratio in (0.5, 1.1, 5)] == pytest.approx(
        [-0.8, -1.1, -1.2]
    )
    capped = [slope(1, 1, math.log(weight), importance_sampling_cap=2) for weight in (0.5, 1.5, 9)]
    assert capped == pytest.approx([-0.5, -1.5, -2])
    assert math.isfinite(slope(1e300, -1))


@pytest.mark.parametrize("loss", ["ppo", "gspo", "cispo", "tests.support.user_functions:unclipped_loss"])
def test_the_range_masks_the_ratio_and_the_cap_truncates_what_is_left(loss):
    def slopes(**settings):
        return [slope(1, 1, math.log(w), policy_loss=loss, **settings) for w in (0.4, 0.6, 3, 6)]

    assert slopes(importance_sampling_range=[0.5, 5]) == pytest.approx([0, -0.6, -3, 0])
    both = slopes(importance_sampling_range=[0.5, 5], importance_sampling_cap=2)
    assert both == pytest.approx([0, -0.6, -2, 0])


def test_a_step_whose_tokens_are_all_stale_and_masked_has_finite_metrics():
    values = {"sampler_log_prob": -200.0, "advantage": 1.0, "weight": 1.0, "share": 1.0, "is_stale": 1.0}
    targets = {name: torch.tensor([value]) for name, value in values.items()}
    tokens = Tokens(torch.tensor([-1.0]), torch.zeros(1), torch.tensor([1]), targets)
    terms = policy_loss(tokens, RLConfig(importance_sampling_range=[0.5, 5]), kl_coef=0)
    assert terms["rollout/logprob_error"] == 0
    metrics = step_metrics({name: term.item() for name, term in terms.items()}, current_share=0)
    assert [metrics[name] for name in ("loss", "importance/ess", "importance/masked")] == [0, 0, 1]
    assert not [name for name in metrics if name.startswith("rollout/")]


def test_dpo_label_smoothing():
    targets = {"ref_log_prob": torch.zeros(2), "weight": torch.ones(2)}
    tokens = Tokens(torch.tensor([-1.0, -3.0]), torch.zeros(2), torch.tensor([1, 1]), targets)
    preferred = 1 / (1 + math.exp(-0.5 * 2))
    expected = -0.9 * math.log(preferred) - 0.1 * math.log(1 - preferred)
    assert dpo_loss(tokens, "sigmoid", 0.5, 0.1)["loss"].item() == pytest.approx(expected)
