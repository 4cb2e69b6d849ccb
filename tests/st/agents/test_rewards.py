"""Reward models, failing verifiers, dynamic sampling that falls short, evaluation, and a user's own maths."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from mindspeed_rl_port.errors import RunError
from tests.oracles.plain_algorithms import (
    assert_same_gradients,
    classifier,
    distribution,
    language_model,
    replay_on_policy,
)
from tests.support.recorded_run import QUESTIONS, Recording, policy_folder, record, run_config, write_rows
from tests.support.tiny import layout
from tests.support.user_functions import checksum

BY_LABEL = {"verifier_function": ["tests.support.user_functions:by_label"]}
FILTERED = BY_LABEL | {
    "n_samples_per_prompt": 2,
    "filter_groups_enable": True,
    "filter_groups_max_batches": 3,
}


def labelled(*labels):
    return [
        {"question": question, "answer": label} for question, label in zip(QUESTIONS, labels, strict=False)
    ]


@pytest.mark.parametrize(
    ("rl", "sizes", "rule_weight"),
    [
        ({"rule_reward": False, "use_integrated_worker": False}, {"tp": 2, "sp": True, "cp": 2}, 0),
        ({"verifier_weight": [2.0]}, {}, 2),
    ],
    ids=["alone-on-its-own-ranks", "with-a-rule"],
)
def test_a_reward_model_scores_as_transformers_does(tmp_path, rl, sizes, rule_weight):
    """Its padding token is also a stop token, so some responses are scored before their end."""
    folder = policy_folder(seed=3, kind=AutoModelForSequenceClassification, num_labels=1, pad_token_id=5)
    sections = {"reward_config": layout(**sizes)[0] | {"load": str(folder)}}
    rl = rl | {"reward_model_weight": 0.5, "n_samples_per_prompt": 12}
    rows, model = (
        record(run_config(tmp_path, "ray_grpo", rl=rl, sections=sections)).rollouts(1),
        classifier(folder),
    )
    assert any(row["response_ids"][-1] == 5 for row in rows)
    for row in rows:
        score = model(torch.tensor([row["prompt_ids"] + row["response_ids"]])).logits.item()
        assert row["reward"] == pytest.approx(
            0.5 * score + rule_weight * checksum(row["response"], "", {}), abs=1e-4
        )


def test_failed_samples_stay_out_of_their_groups(tmp_path, capsys):
    rl = BY_LABEL | {"n_samples_per_prompt": 4, "verifier_timeout": 1, "verifier_parallel": 4}
    config = run_config(tmp_path, "ray_grpo", labelled("fine", "flaky", "flaky", "raise", "hang"), rl=rl)
    run = record(config)
    replay_on_policy(config, run)
    sizes = np.bincount([row["group"] for row in run.rollouts(1)], minlength=5)
    assert sizes[0] == 4 and 0 < sizes[1:3].sum() < 8 and not sizes[3:].any()
    assert run.metrics[1]["reward/failed"] == 20 - sizes.sum()
    assert f"{20 - sizes.sum()} of 20 samples are left out" in capsys.readouterr().out


def test_a_batch_in_which_all_fail_stops_the_run(tmp_path):
    with pytest.raises(RunError, match="no grade"):
        record(run_config(tmp_path, "ray_grpo", labelled("raise", "raise"), rl=BY_LABEL))


def test_empty_iterations_skip_the_update_and_then_stop_the_run(tmp_path, capsys):
    config = run_config(
        tmp_path, "ray_dapo", labelled(*["constant"] * 4), run={"train_iters": 9}, rl=FILTERED
    )
    with pytest.raises(RunError, match=r"For 3 iterations in a row.*the same"):
        record(config)
    run = Recording(tmp_path)
    assert not run.steps("actor")
    assert [row["train/num_gen_batches"] for row in run.metrics.values()] == [3, 3]
    assert capsys.readouterr().out.count("Skipping this update") == 2


def test_one_surviving_group_trains_on_two_ranks(tmp_path, capsys):
    rl = FILTERED | {"filter_groups_max_batches": 1}
    config = run_config(
        tmp_path, "ray_dapo", labelled("constant", "fine", "constant", "constant"), rl=rl, dp=2
    )
    run = record(config)
    replay_on_policy(config, run)
    assert [row["group"] for row in run.rollouts(1)] == [1, 1]
    assert "1 of the 4 groups wanted" in capsys.readouterr().out


def test_avg_and_pass_at_k(tmp_path):
    """Of four prompts, one is never solved, one always, and two about half of the time."""
    (tmp_path / "odds.py").write_text(
        "import zlib\ndef score(response, label, row):\n"
        "    return float(zlib.crc32(response.encode()) % 2 < int(label))\n"
    )
    held_out = write_rows(tmp_path / "test.jsonl", labelled("0", "2", "1", "1"))
    rl = {"verifier_function": [f"{tmp_path}/odds.py:score"], "eval_samples": 64}
    run = record(
        run_config(
            tmp_path, "ray_grpo", run={"valid_data_path": held_out}, rl=rl, sampling={"ignore_eos": True}
        )
    )
    assert run.metrics[0]["eval/pass@64"] == 0.75
    assert run.metrics[0]["eval/avg@64"] == pytest.approx(0.5, abs=0.08)


def test_a_users_own_loss_and_advantage(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def advantage(rewards):\n    return rewards - rewards.min()\n\n"
        "def loss(log_prob, old_log_prob, advantage):\n    return -advantage * log_prob * log_prob.mean()\n"
    )
    rl = {
        "policy_loss": f"{tmp_path}/mine.py:loss",
        "adv_estimator": f"{tmp_path}/mine.py:advantage",
        "init_kl_coef": 0,
    }
    run = record(run_config(tmp_path, "ray_grpo", rl=rl, cp=2))
    model, rows, losses = language_model(policy_folder()), run.rollouts(1), []
    for row in rows:
        log_prob = distribution(model, row["prompt_ids"], row["response_ids"], 0.7)[0]
        lowest = min(other["reward"] for other in rows if other["group"] == row["group"])
        losses.append(-(row["reward"] - lowest) * log_prob * log_prob.mean())
    torch.cat(losses).mean().backward()
    assert_same_gradients(run.steps("actor")[0], model)
