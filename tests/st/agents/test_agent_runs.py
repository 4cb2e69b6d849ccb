"""Whole runs with an agent function: gradients against transformers turn by turn, logs, failures, a kill."""

import os
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import psutil
import pytest
from transformers import AutoTokenizer

from mindspeed_rl_port.errors import RunError, UserError
from tests.oracles.plain_algorithms import distribution, language_model, replay_on_policy
from tests.support.paths import ROOT
from tests.support.processes import survivors
from tests.support.recorded_run import LAYOUTS, read_rows, record, write_rows
from tests.support.resumable import run
from tests.support.talking_agents import agent_config, qwen3_folder


def continues(earlier, later):
    ids = earlier["prompt_ids"] + earlier["response_ids"]
    return later["prompt_ids"][: len(ids)] == ids


@pytest.mark.parametrize(
    ("stage", "rl", "sizes"),
    [
        ("ray_grpo", {"token_level_loss": False, "epochs": 2}, LAYOUTS["tp2-sp-cp2"]),
        (
            "ray_dapo",
            {"overlong_buffer_enable": True, "overlong_buffer": 80, "filter_groups_enable": True},
            {},
        ),
        ("ray_ppo", {"use_kl_in_reward": True, "gamma": 0.9}, {"pp": 2}),
    ],
)
def test_gradients_are_those_of_each_logged_turn_alone(tmp_path, stage, rl, sizes):
    config = agent_config(tmp_path, "every_shape", stage, rl=rl | {"max_total_response_length": 100}, **sizes)
    replay_on_policy(config, recording := record(config))
    rows = recording.rollouts(1)
    assert [len(row["turns"]) for row in rows] == [5] * 6 and recording.metrics[1]["turns/mean"] == 5
    assert any(continues(*row["turns"][:2]) for row in rows)
    for row in rows:
        _, first, second, aside, _ = row["turns"]
        assert first["prompt_ids"] == second["prompt_ids"] and len(second["response_ids"]) <= 3
        assert [turn["messages_before"] for turn in row["turns"]] == [1, 3, 3, None, 5]
        assert aside["messages"][0]["content"].startswith("Sum up")
    assert any(row["turns"][1]["response_ids"][:3] != row["turns"][2]["response_ids"] for row in rows)


def test_five_turns_under_a_template_that_drops_reasoning_keep_the_samplers_log_probs(tmp_path):
    held_out = {"valid_data_path": write_rows(tmp_path / "valid.jsonl", [{"question": "high tide?"}])}
    config = agent_config(tmp_path, "five_turns", run=held_out, rl={"n_samples_per_prompt": 6})
    recording, model = record(config), language_model(qwen3_folder())
    tokenizer, rows = AutoTokenizer.from_pretrained(qwen3_folder()), recording.rollouts(1)
    print("logprob_error", recording.metrics[1]["rollout/logprob_error"])
    assert recording.metrics[1]["rollout/logprob_error"] < 1.001
    pairs = [pair for row in rows for pair in zip(row["turns"], row["turns"][1:], strict=False)]
    kept = [earlier for earlier, later in pairs if continues(earlier, later)]
    assert any(tokenizer.encode(turn["text"]) != turn["response_ids"] for turn in kept)
    thoughts = [pair for pair in pairs if "</think>" in pair[0]["text"][2:]]
    assert thoughts and not any(continues(*pair) for pair in thoughts)
    for turn in (turn for row in rows for turn in row["turns"]):
        expected = distribution(model, turn["prompt_ids"], turn["response_ids"], 0.7)[0].tolist()
        assert turn["sampler_log_probs"] == pytest.approx(expected, abs=1e-4)
    (answer,) = read_rows(tmp_path / "run/eval/iter_0000001.jsonl")
    assert (recording.metrics[1]["eval/turns"], len(answer["messages"])) == (5, 10)
    assert recording.metrics[1]["eval/score"] == answer["scores"]["agent"]


@pytest.mark.parametrize("failure_score", [None, -1])
def test_an_agent_scores_or_leaves_it_to_the_verifiers_or_fails(tmp_path, failure_score):
    rl = {"verifier_failure_score": failure_score}
    config = agent_config(tmp_path, "by_number", rl=rl, questions="abcd")
    replay_on_policy(config, recording := record(config))
    scorers = {row["group"]: list(row["scores"]) for row in recording.rollouts(1)}
    assert scorers == {0: ["agent"], 1: list(config.rl.verifier_function)} | (
        {2: []} if failure_score else {}
    )
    failed = {row["group"]: row for row in read_rows(tmp_path / "run/rollouts/failed_0000001.jsonl")}
    assert failed[2]["cause"].startswith("the agent raised KeyError: 2 (talking_agents.py, line")
    assert (failed[2]["reward"], len(failed[2]["turns"])) == (failure_score, 2)
    assert (failed[3]["reward"], failed[3]["cause"]) == (None, "the agent never called the policy")


def test_a_built_in_verifier_never_scores_against_a_missing_label(tmp_path):
    with pytest.raises(RunError, match="the agent returned no reward, and the row has no label"):
        run(agent_config(tmp_path, "unscored", rl={"verifier_function": ["final_answer"]}))


def test_a_function_that_is_no_agent_is_refused_before_any_worker_starts(tmp_path):
    with pytest.raises(UserError, match=r"Write async def agent\(messages, row, policy\)"):
        run(agent_config(tmp_path, "score"))
    assert not (tmp_path / "run").exists()


def test_a_run_killed_in_mid_episode_leaves_nothing_behind_and_trains_each_prompt_once(tmp_path):
    keys = {"global_batch_size": 2, "train_iters": 3, "save_interval": 1}
    config = agent_config(tmp_path, "over_http", run=keys, questions="abcdef")
    (tmp_path / "mine.yaml").write_text(config.to_yaml())
    (pause := tmp_path / "pause").touch()
    command = [sys.executable, "-m", "mindspeed_rl_port", "train", "--config-name", tmp_path / "mine.yaml"]
    controller = subprocess.Popen(command, cwd=ROOT, env=os.environ | {"PAUSE": str(pause)})
    try:
        while not ((url := tmp_path / "url").exists() and url.read_text()):
            assert controller.poll() is None
            time.sleep(0.1)
        children = [child.pid for child in psutil.Process(controller.pid).children(recursive=True)]
    finally:
        controller.kill()
        controller.wait()
    assert children and not survivors(children)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(url.read_text()).port))

    run(config)
    logs = sorted(tmp_path.glob("run/rollouts/*"))
    asked = [[row["messages"][0]["content"] for row in read_rows(log)] for log in logs]
    assert list(map("".join, asked)) == ["aaabbb", "cccddd", "eeefff"]
    assert [row["iteration"] for row in read_rows(tmp_path / "run/metrics.jsonl")] == [1, 2, 3]
