"""GRPO, DAPO and PPO through the real trainer, against plain transformers in every gradient."""

import numpy as np
import pytest
from transformers import AutoModelForSequenceClassification

from tests.oracles.plain_algorithms import replay_on_policy
from tests.support.recorded_run import LAYOUTS, QUESTIONS, policy_folder, record, run_config
from tests.support.tiny import layout
from tests.support.user_functions import checksum, parity

each_layout = pytest.mark.parametrize("sizes", LAYOUTS.values(), ids=LAYOUTS)


def matching_run(config):
    run = record(config)
    replay_on_policy(config, run)
    return run


def other_reference(**run):
    return {"ref_model": str(policy_folder(seed=1)), **run}


@each_layout
def test_grpo(tmp_path, sizes):
    rl = {"mini_batch_size": 2, "init_kl_coef": 0.1, "entropy_coeff": 0.01, "token_level_loss": False}
    run = matching_run(run_config(tmp_path, "ray_grpo", run=other_reference(train_iters=2), rl=rl, **sizes))
    rows = run.rollouts(2)
    assert [row["reward"] for row in rows] == [checksum(row["response"], "", {}) for row in rows]
    assert len({len(row["response_ids"]) for row in rows}) > 3
    assert run.metrics[2]["actor/pg_clipfrac"] > 0
    assert run.metrics[2]["rollout/logprob_error"] == pytest.approx(1, abs=1e-4)


@each_layout
def test_dapo(tmp_path, sizes):
    rl = {
        "verifier_function": ["tests.support.user_functions:parity"],
        "n_samples_per_prompt": 2,
        "mini_batch_size": 3,
        "epochs": 2,
        "clip_higher_enable": True,
        "clip_ratio_low": 0.2,
        "clip_ratio_high": 0.28,
        "overlong_buffer_enable": True,
        "overlong_buffer": 4,
        "overlong_buffer_penalty_factor": 0.5,
        "filter_groups_enable": True,
        "filter_groups_max_batches": 8,
    }
    run = matching_run(run_config(tmp_path, "ray_dapo", rl=rl, **sizes))
    rows = run.rollouts(1)
    scores = np.array([parity(row["response"], "", {}) for row in rows])
    penalties = np.array([0.5 * max(len(row["response_ids"]) - 6, 0) / 4 for row in rows])
    assert scores.reshape(4, 2).sum(1).tolist() == [1] * 4  # a full batch, and every group varies
    assert [row["reward"] for row in rows] == pytest.approx(scores - penalties)
    assert penalties.any()
    assert run.metrics[1]["train/num_gen_batches"] > 1
    assert run.metrics[1]["actor/pg_clipfrac"] > 0


@each_layout
def test_ppo(tmp_path, sizes):
    """With TP and CP, the value head repeats its work after a gather, which must not scale its gradient."""
    rl = {
        "mini_batch_size": 2,
        "use_kl_in_reward": True,
        "init_kl_coef": 0.1,
        "kl_penalty": "kl",
        "kl_ctrl_type": "adaptive",
        "kl_target": 0.01,
        "kl_horizon": 6,
        "gamma": 0.9,
        "lam": 0.8,
        "cliprange_value": 0.01,
    }
    critic = {"critic_config": layout(**sizes)[0] | {"lr": 0.01}}
    settings = other_reference(train_iters=2)
    run = matching_run(run_config(tmp_path, "ray_ppo", run=settings, rl=rl, sections=critic, **sizes))
    assert run.metrics[2]["actor/kl_coef"] == pytest.approx(0.1 * (1 + 0.2 * 12 / 6))
    assert run.metrics[2]["actor/pg_clipfrac"] > 0
    assert run.metrics[2]["critic/vf_clipfrac"] > 0


def test_gspo_with_shuffled_mini_batches_and_padded_rows(tmp_path):
    rl = {
        "policy_loss": "gspo",
        "mini_batch_size": 1,
        "shuffle_mini_batch": True,
        "use_remove_padding": False,
    }
    sizes = {"tp": 2, "sp": True, "cp": 2, "algo": "ulysses"}
    run = matching_run(run_config(tmp_path, "ray_grpo", run={"seed": 1}, rl=rl, **sizes))
    assert [row["group"] for row in run.rollouts(1)[::3]] != [0, 1, 2, 3]


def test_dr_grpo(tmp_path):
    matching_run(run_config(tmp_path, "ray_grpo", rl={"adv_estimator": "dr_grpo", "init_kl_coef": 0}))


def test_a_frozen_role_ignores_recompute_settings(tmp_path):
    sections = {"ref_config": {"micro_batch_size": 2}}
    recompute = {"recompute_method": "block", "recompute_num_layers": 1}
    run = {"recompute_granularity": "full"}
    matching_run(run_config(tmp_path, "ray_grpo", run=run, sections=sections, **recompute))


def test_kl_in_a_groups_rewards(tmp_path):
    rl = {"use_kl_in_reward": True, "init_kl_coef": 0.1}
    matching_run(run_config(tmp_path, "ray_grpo", run=other_reference(), rl=rl))


def test_whitening_covers_the_whole_batch(tmp_path):
    """One context-parallel rank holds none of the first sample's response."""
    sizes = {"dp": 2, "cp": 2}
    config = run_config(
        tmp_path,
        "ray_ppo",
        [{"question": "sixsix", "answer": "1"}, {"question": "to", "answer": "1"}],
        rl={"n_samples_per_prompt": 1, "max_prompt_length": 7},
        sections={
            "critic_config": layout(**sizes)[0],
            "generate_config": {"max_model_len": 8, "sampling_config": {"max_tokens": 6, "ignore_eos": True}},
        },
        **sizes,
    )
    rows = matching_run(config).rollouts(1)
    assert [(len(row["prompt_ids"]), len(row["response_ids"])) for row in rows] == [(6, 2), (2, 6)]


@pytest.mark.parametrize("sp", [False, True])
def test_replicated_weights_do_not_drift(tmp_path, sp):
    """Reading the steps compares the ranks' copies."""
    critic = {"critic_config": layout(tp=2, sp=sp)[0]}
    run = matching_run(run_config(tmp_path, "ray_ppo", rl={"epochs": 3}, sections=critic, tp=2, sp=sp))
    steps = run.steps("critic")
    assert len(steps) == 3
    assert {"score.weight", "model.layers.0.self_attn.q_norm.weight"} <= steps[0]["after"].keys()


def test_a_critic_has_its_own_layout_and_the_same_new_head_in_each(tmp_path):
    rows = [{"question": question, "answer": "1"} for question in QUESTIONS[:3]]
    placements = {
        "colocated": ({"dp": 2}, {"tp": 2, "sp": True}, {}),
        "apart": ({}, {"pp": 2}, {"use_integrated_worker": False, "critic_resource": {"num_npus": 2}}),
    }
    heads = []
    for name, (actor, critic, rl) in placements.items():
        sections = {"critic_config": layout(**critic)[0]}
        config = run_config(tmp_path / name, "ray_ppo", rows, rl=rl, sections=sections, **actor)
        heads.append(matching_run(config).steps("critic")[0]["before"]["score.weight"])
    assert np.array_equal(*heads)
    assert heads[0].any()


def test_warm_up_trains_only_the_critic(tmp_path):
    """This critic comes with a head, which it must keep."""
    critic = policy_folder(seed=2, kind=AutoModelForSequenceClassification, num_labels=1)
    sections = {"critic_config": {"load": str(critic)}}
    config = run_config(
        tmp_path, "ray_ppo", run={"train_iters": 3}, rl={"critic_warmup": 2}, sections=sections
    )
    run = matching_run(config)
    assert (len(run.steps("critic")), len(run.steps("actor"))) == (3, 1)
    assert ["actor/loss" in row for row in run.metrics.values()] == [False, False, True]
