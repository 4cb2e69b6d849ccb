"""Whole runs with rewards as people bring them: their weights, their logs and their metrics."""

import math
import zlib

import numpy as np
import pytest

from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.rewards.grader import Grader
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.storage.checkpoints import best_checkpoint, list_checkpoints
from simulator.services import judge_by_length, serving
from tests.oracles.plain_algorithms import distribution, language_model, replay_on_policy
from tests.support.paths import ROOT
from tests.support.recorded_run import QUESTIONS, policy_folder, read_rows, record, run_config, write_rows
from tests.support.resumable import run, run_until, weights

REWARDS = """
import zlib

def near(text, target, level):
    return (zlib.crc32(text.encode()) + int(target) * level) % 10 / 8

def ours(response, label, row):
    return near(response, label, row["extra_info"]["level"])

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source in ("maths", "code")
    score = near(solution_str, ground_truth, extra_info["level"])
    return {"score": score, "length": len(solution_str), "why": "so"}

async def trls(prompts, completions, reward_model, extra_info, **kwargs):
    assert len(completions) == 3 and prompts[0][0]["role"] == "user"
    columns = zip(completions, reward_model, extra_info)
    return [near(c[0]["content"], truth["ground_truth"], info["level"]) for c, truth, info in columns]

def only_code(response, label, row):
    return 1 if row["data_source"] == "code" else None

def mostly_broken(response, label, row):
    return {"2": 0.5}[label]

def worse_and_worse(completions, trainer_state, log_metric, **kwargs):
    log_metric("step", trainer_state.global_step)
    return [zlib.crc32(c[0]["content"].encode()) % 10 / 10 - trainer_state.global_step for c in completions]
"""
ROWS = [
    {
        "prompt": [{"role": "user", "content": question}],
        "data_source": "code" if number == 1 else "maths",
        "reward_model": {"style": "rule", "ground_truth": number},
        "extra_info": {"level": number + 2},
    }
    for number, question in enumerate(QUESTIONS[:4])
]


@pytest.fixture
def config_with(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)

    def make(*names, folder="a", run=None, rl=None, **others):
        rl = {"verifier_function": [f"{tmp_path}/rewards.py:{name}" for name in names], **(rl or {})}
        return run_config(tmp_path / folder, "ray_grpo", ROWS, run=run, rl=rl, **others)

    return make


def test_one_reward_in_three_forms_gives_the_same_weights(tmp_path, config_with):
    configs = [
        config_with(name, folder=name, run={"train_iters": 2}) for name in ("ours", "compute_score", "trls")
    ]
    replay_on_policy(configs[1], record(configs[1]))
    run(configs[0]), run(configs[2])
    ours, *others = (weights(tmp_path / name / "run") for name in ("ours", "compute_score", "trls"))
    start = language_model(policy_folder()).state_dict()
    assert any(not tensor.equal(start[name].to(tensor.dtype)) for name, tensor in ours.items())
    assert all(tensor.equal(other[name]) for other in others for name, tensor in ours.items())


def test_the_logs_and_the_curves_of_each_source_and_verifier(tmp_path, config_with):
    held_out = {"valid_data_path": write_rows(tmp_path / "valid.jsonl", ROWS)}
    config = config_with("compute_score", "only_code", run=held_out, rl={"eval_samples": 4})
    first, second = config.rl.verifier_function
    recording = record(config)
    rows, model = recording.rollouts(1), language_model(policy_folder())
    for row in rows:
        number = row["group"]
        score = (zlib.crc32(row["response"].encode()) + number * (number + 2)) % 10 / 8
        assert (row["label"], row["source"]) == (str(number), ROWS[number]["data_source"])
        assert row["scores"] == {
            first: score,
            second: 1 if number == 1 else None,
            f"{first}/length": len(row["response"]),
        }
        assert (row["reward"], row["remarks"]) == (score + (number == 1), {f"{first}/why": "so"})
        group = np.array([other["reward"] for other in rows if other["group"] == number])
        assert row["advantage"] == pytest.approx(
            (row["reward"] - group.mean()) / (group.std(ddof=1) + 1e-6), abs=1e-4
        )
        expected = distribution(model, row["prompt_ids"], row["response_ids"], 0.7)[0].tolist()
        assert row["sampler_log_probs"] == pytest.approx(expected, abs=1e-4)
        assert row["versions"] == [0] * len(expected)
        assert row["finish_reason"] == ("stop" if 2 <= row["response_ids"][-1] < 16 else "length")

    def mean(rows, source):
        return pytest.approx(np.mean([row["reward"] for row in rows if row["source"] == source]))

    metrics, answers = (
        recording.metrics[1],
        read_rows(recording.folder / "run" / "eval" / "iter_0000001.jsonl"),
    )
    greedy, sampled = answers[:4], answers[4:]
    assert metrics[f"{second}_rewards/mean"] == metrics[f"eval/verifier/{second}"] == 1
    assert metrics[f"{first}_rewards/length"] == pytest.approx(
        np.mean([len(row["response"]) for row in rows])
    )
    for source in ("maths", "code"):
        assert metrics[f"reward/source/{source}"] == mean(rows, source)
        assert metrics[f"eval/score/{source}"] == mean(greedy, source)
        assert metrics[f"eval/avg@4/{source}"] == mean(sampled, source)
    rewards = np.reshape([row["reward"] for row in sampled], (4, 4)).mean(axis=1)
    solved = np.reshape([row["scores"][first] >= 1 for row in sampled], (4, 4)).any(axis=1)
    for name, values in {"eval/avg@4": rewards, "eval/pass@4": solved}.items():
        assert metrics[name] == pytest.approx(values.mean())
        assert metrics[f"{name}_stderr"] == pytest.approx(values.std(ddof=1) / math.sqrt(4))


def test_when_most_samples_fail_the_warning_is_the_true_cause(tmp_path, config_with, capsys):
    recording = record(config_with("mostly_broken"))
    output = capsys.readouterr().out
    assert "All rewards are equal" not in output and "failed on 75% of the samples" in output
    assert (
        "3 x" in output
        and "KeyError: '3' (rewards.py, line 24)" in output
        and "train.jsonl, line 4" in output
    )
    failed = read_rows(recording.folder / "run" / "rollouts" / "failed_0000001.jsonl")
    assert [(row["group"], row["reward"]) for row in failed] == [
        (g, None) for g in (0, 1, 3) for _ in range(3)
    ]
    assert all(f"KeyError: '{row['label']}'" in row["cause"] and row["response_ids"] for row in failed)


def test_with_a_failure_score_failed_samples_are_trained(config_with):
    config = config_with("mostly_broken", "ours", rl={"verifier_failure_score": -1})
    replay_on_policy(config, recording := record(config))
    assert (recording.metrics[1]["reward/failed"], recording.metrics[1]["train/samples"]) == (9, 12)


def test_a_run_that_stops_on_failures_has_logged_them(tmp_path):
    rl = {"verifier_function": ["tests.support.user_functions:by_label"]}
    with pytest.raises(
        RunError, match=r"(?s)All 3 samples.*no grade \(user_functions.py, line \d+\).*line 1"
    ):
        run(run_config(tmp_path, "ray_grpo", [{"question": "a", "answer": "raise"}], rl=rl))
    assert len(read_rows(tmp_path / "run" / "rollouts" / "failed_0000001.jsonl")) == 3


def test_a_judge_grades_groups_while_others_are_still_sampled(tmp_path, monkeypatch):
    events, step, submit = [], Rollout.step, Grader.submit
    monkeypatch.setattr(Rollout, "step", lambda *args: events.append("step") or step(*args))
    monkeypatch.setattr(Grader, "submit", lambda *args: events.append("group") or submit(*args))
    rl = {"verifier_function": [f"{ROOT}/examples/llm_judge.py:judge"], "verifier_retries": 10}
    sections = {
        "generate_config": {"max_num_seqs": 3, "sampling_config": {"max_tokens": 20, "ignore_eos": True}}
    }
    with serving(judge_by_length, refused_share=0.2) as service:
        monkeypatch.setenv("JUDGE_URL", service.url)
        monkeypatch.setenv("JUDGE_MODEL", "mock")
        rows = record(run_config(tmp_path, "ray_grpo", rl=rl, sections=sections)).rollouts(1)
    assert [row["reward"] for row in rows] == [len(row["response"]) % 11 / 10 for row in rows] and len(
        rows
    ) == 12
    assert "step" in events[events.index("group") :]


def test_a_key_chooses_the_best_checkpoint_and_a_new_choice_starts_afresh(tmp_path, config_with):
    def config(metric, iterations):
        keys = {"valid_data_path": write_rows(tmp_path / "valid.jsonl", ROWS), "eval_interval": 1}
        keys |= {"train_iters": iterations, "metric_for_best_checkpoint": metric}
        return config_with("worse_and_worse", run=keys)

    def best():
        return best_checkpoint(list_checkpoints(tmp_path / "a" / "run")[0]).iteration

    with pytest.raises(UserError, match=r"gives no eval/pass@4(?s:.*)eval_samples"):
        validate(config("pass@4", 2))
    with pytest.raises(UserError, match=r"is eval/score/math, but.*eval/score/maths"):
        run(config("eval/score/math", 2))
    run_until(config(None, 5), 2)
    assert best() == 1
    run(config(f"verifier/{tmp_path}/rewards.py:worse_and_worse/step", 4))
    assert best() == 4
    run(config("-eval/score/code", 6))
    assert best() == 6


def test_a_column_that_no_row_has_is_refused_before_any_worker_starts(tmp_path):
    (tmp_path / "mine.py").write_text("def reward(completions, solution, **kwargs): ...")
    with pytest.raises(UserError, match=r"`solution`.*has answer, question"):
        run(run_config(tmp_path, "ray_grpo", rl={"verifier_function": [f"{tmp_path}/mine.py:reward"]}))
    assert not (tmp_path / "run").exists()
