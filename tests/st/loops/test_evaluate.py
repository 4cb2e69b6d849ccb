"""Evaluation on its own, against plain transformers."""

import time

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.loops.launch import evaluate
from tests.support.recorded_run import QUESTIONS, STOPS, policy_folder, run_config, write_rows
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
    assert scores(config) == {"eval/score": pytest.approx(sum(rewards) / len(rewards)), "eval/failed": 0}
    assert not (tmp_path / "run").exists()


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
    assert files() == before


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
    assert found == {"eval/score": expected, "eval/failed": 4, "eval/avg@2": expected, "eval/pass@2": 3 / 8}


def test_dpo_is_not_scored_against_itself(tmp_path):
    with pytest.raises(UserError, match=r"the model itself. Set megatron_training\.ref_model"):
        scores(run_config(tmp_path, "dpo", run=held_out(tmp_path)))


class Hangs(Probe):
    def infer(self, *args):
        time.sleep(600)


def test_a_rank_that_hangs_is_shown_and_no_file_is_left(tmp_path):
    config = run_config(tmp_path, "sft", run=held_out(tmp_path, hang_timeout_minutes=0.2))
    with ForkedCluster(TIMEOUT_S) as cluster, pytest.raises(RunError, match=r"(?s)did not finish.* in infer"):
        evaluate(config, cluster, Hangs)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["train.jsonl", "valid.jsonl"]
