"""Evaluation on its own, against plain transformers."""

import time

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.loops.launch import evaluate
from tests.support.recorded_run import QUESTIONS, STOPS, policy_folder, read_rows, run_config, write_rows
from tests.support.resumable import run
from tests.support.tiny import TIMEOUT_S, Probe
from tests.support.user_functions import checksum

ROWS = [{"question": question, "answer": "1"} for question in QUESTIONS]


class WithoutOptimizer(Probe):
    def __init__(self, *args):
        super().__init__(*args)
        assert {name: hasattr(engine, "optimizer") for name, engine in self.engines.items()} == {
            "actor": False
        }


def scores(config):
    with ForkedCluster(TIMEOUT_S) as cluster:
        return evaluate(config, cluster, WithoutOptimizer)


def held_out(folder, **keys):
    return {"valid_data_path": write_rows(folder / "valid.jsonl", ROWS), **keys}


def test_a_policy_scores_as_its_greedy_answers_do_and_needs_no_training_data(tmp_path):
    model, tokenizer = (
        kind.from_pretrained(policy_folder()) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    rewards = []
    for question in QUESTIONS:
        prompt = torch.tensor([tokenizer.encode(question)])
        answer = model.generate(prompt, max_new_tokens=10, do_sample=False)[0, prompt.shape[1] :].tolist()
        text = tokenizer.decode([token for token in answer if token not in STOPS], skip_special_tokens=True)
        rewards.append(checksum(text, "1", {}))
    overlap = dict.fromkeys(
        ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"), True
    )
    config = run_config(tmp_path, "ray_ppo", run=held_out(tmp_path, data_path=None), dp=2, **overlap)
    found = scores(config)
    assert found == {
        "eval/score": pytest.approx(np.mean(rewards)),
        "eval/score_stderr": pytest.approx(np.std(rewards, ddof=1) / len(rewards) ** 0.5),
        "eval/failed": 0,
        "eval/verifier/tests.support.user_functions:checksum": pytest.approx(np.mean(rewards)),
    }
    assert read_rows(tmp_path / "run" / "metrics.jsonl") == [{"iteration": 0, **found}]
    assert [row["reward"] for row in read_rows(tmp_path / "run" / "eval" / "iter_0000000.jsonl")] == rewards
    assert not (tmp_path / "run" / "checkpoints").exists() and not (tmp_path / "run" / "hf").exists()


def test_a_run_in_save_is_neither_scored_nor_changed(tmp_path):
    model, tokenizer = (
        kind.from_pretrained(policy_folder()) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    losses = []
    for question in QUESTIONS:
        ids = torch.tensor([[*tokenizer.encode(question + "1"), tokenizer.eos_token_id]])
        losses.append(torch.nn.functional.cross_entropy(model(ids).logits[0, -3:-1], ids[0, -2:]).item())
    config = run_config(tmp_path, "sft", run=held_out(tmp_path))
    run(config)

    def files():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    before = files()
    assert scores(config) == {"eval/loss": pytest.approx(sum(losses) / len(losses), rel=1e-5)}
    assert {path: content for path, content in files().items() if "evaluations" not in path.parts} == before
    assert read_rows(tmp_path / "run" / "evaluations" / "1" / "metrics.jsonl")[0]["eval/loss"] > 0


def test_without_held_out_rows_it_says_what_to_set(tmp_path):
    with pytest.raises(UserError, match=r"no held-out rows.*valid_data_path"):
        scores(run_config(tmp_path, "sft"))


@pytest.mark.parametrize(("wrong", "expected"), [(0, 3 / 8), (-1, (3 - 5) / 8)])
def test_an_answer_that_a_verifier_fails_on_counts_against_the_score(tmp_path, wrong, expected):
    (tmp_path / "reward.py").write_text("def as_labelled(response, label, row):\n    return float(label)\n")
    labels = [1, 1, 1, wrong, *["no number"] * 4]
    rows = [{"question": f"q{number}", "answer": label} for number, label in enumerate(labels)]
    run = {"valid_data_path": write_rows(tmp_path / "valid.jsonl", rows)}
    rl = {"verifier_function": [f"{tmp_path}/reward.py:as_labelled"], "eval_samples": 2}
    found = scores(run_config(tmp_path, "ray_grpo", run=run, rl=rl))
    assert {name: value for name, value in found.items() if "_stderr" not in name} == {
        "eval/score": expected,
        "eval/failed": 4,
        f"eval/verifier/{tmp_path}/reward.py:as_labelled": expected,
        "eval/avg@2": expected,
        "eval/pass@2": 3 / 8,
    }
    first = tmp_path / "run" / "eval" / "iter_0000000.jsonl"
    assert [row["greedy"] for row in read_rows(first) if row["cause"]] == [True] * 4 + [False] * 8

    found = scores(run_config(tmp_path, "ray_grpo", run=run, rl=rl | {"verifier_failure_score": 2}))
    assert (found["eval/score"], found["eval/failed"], found["eval/pass@2"]) == (
        (3 + wrong + 8) / 8,
        4,
        3 / 8,
    )
    assert read_rows(first)[4]["reward"] == 2
    assert read_rows(tmp_path / "run" / "previous" / "1" / "eval" / first.name)[4]["reward"] is None


def test_dpo_is_not_scored_against_itself(tmp_path):
    with pytest.raises(UserError, match=r"the model itself. Set megatron_training\.ref_model"):
        scores(run_config(tmp_path, "dpo", run=held_out(tmp_path)))


class Hangs(Probe):
    def infer(self, *args):
        time.sleep(600)


def test_a_rank_that_hangs_is_shown(tmp_path):
    config = run_config(tmp_path, "sft", run=held_out(tmp_path, hang_timeout_minutes=0.2))
    with ForkedCluster(TIMEOUT_S) as cluster, pytest.raises(RunError, match=r"(?s)did not finish.* in infer"):
        evaluate(config, cluster, Hangs)
    assert not read_rows(tmp_path / "run" / "metrics.jsonl")


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_each_source_has_the_figures_that_it_gives_alone(tmp_path, stage):
    rows = [{"question": question, "chosen": question[::-1], "rejected": "no"} for question in QUESTIONS]
    rows = (
        rows if stage == "dpo" else [{"question": row["question"], "answer": row["chosen"]} for row in rows]
    )
    files = [write_rows(tmp_path / "few.jsonl", rows[:2]), write_rows(tmp_path / "many.jsonl", rows[2:])]
    reference = {"ref_model": str(policy_folder(seed=1))} if stage == "dpo" else {}

    def evaluated(paths):
        with ForkedCluster(TIMEOUT_S) as cluster:
            return evaluate(run_config(tmp_path, stage, run={"valid_data_path": paths, **reference}), cluster)

    together = evaluated(files)
    for name, value in evaluated(files[0]).items():
        assert together[f"{name}/few"] == pytest.approx(value, rel=1e-5)
    assert together["eval/loss/few"] != together["eval/loss/many"]


def test_a_failure_flatters_no_figure(tmp_path):
    """Each greedy answer fails, and so do the sampled answers to all but the last prompt."""
    (tmp_path / "reward.py").write_text(
        "def one(response, label, row):\n    return 1\n"
        "def ranked(completions, question):\n"
        "    assert len(completions) > 1 and len(question[0]) < 3\n    return [-3] * len(completions)\n"
        "def compute_score(solution_str, ground_truth):\n"
        "    return {'score': 0, 'acc': 1 / int(ground_truth)}\n"
    )
    rows = [{"question": question, "answer": number % 2} for number, question in enumerate(QUESTIONS)]
    names = [f"{tmp_path}/reward.py:{name}" for name in ("one", "ranked", "compute_score")]
    run = {"valid_data_path": write_rows(tmp_path / "valid.jsonl", [*rows, {"question": "b", "answer": 1}])}
    found = scores(
        run_config(tmp_path, "ray_grpo", run=run, rl={"verifier_function": names, "eval_samples": 2})
    )
    assert (found["eval/score"], found["eval/avg@2"], found["eval/failed"]) == (-2, -2, 7)
    assert (found["eval/pass@2"], found[f"eval/verifier/{names[2]}/acc"]) == pytest.approx((1 / 7, 4 / 7))
    assert read_rows(tmp_path / "run" / "eval" / "iter_0000000.jsonl")[1]["place"] == "valid.jsonl, line 2"
