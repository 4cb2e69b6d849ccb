"""Reward rises. The task is to go on with a prompt in its own kind of character."""

import random

import pytest

from tests.support.recorded_run import Recording, run_config, write_rows
from tests.support.resumable import run, run_until
from tests.support.tiny import model_folder

KINDS = ("0123456789", "abcdefghijklm", "NOPQRSTUVWXYZ")
TOKENS = 4
# The answers have no character in common, so a policy that ignores its prompt scores this at most.
BLIND = 1 / len(KINDS)
REWARD = f"""
def in_kind(response, label, row):
    return sum(character in label for character in response[:{TOKENS}]) / {TOKENS}
"""
STOP, END = 50, 53


def learning_config(folder, seed):
    draw = random.Random(seed).choices
    rows = [{"question": "".join(draw(kind, k=6)), "answer": kind} for _ in range(110) for kind in KINDS]
    held_out, training = rows[:30], rows[30:]
    assert not [row for row in held_out if row in training]
    (folder / "reward.py").write_text(REWARD)
    settings = {
        "seed": seed,
        "valid_data_path": write_rows(folder / "valid.jsonl", held_out),
        "global_batch_size": 12,
        "train_iters": END,
        "eval_interval": STOP,
        "lr": 3e-3,
        "adam_eps": 1e-8,
    }
    rl = {"n_samples_per_prompt": 8, "verifier_function": [f"{folder}/reward.py:in_kind"], "init_kl_coef": 0}
    sampling = {"max_tokens": TOKENS, "temperature": 1.0}
    return run_config(folder, "ray_grpo", training, model_folder("qwen3", seed), settings, rl, sampling)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_reward_rises_on_held_out_rows_and_holds_after_a_resume(tmp_path, seed):
    config = learning_config(tmp_path, seed)
    run_until(config, STOP)
    run(config)
    metrics = Recording(tmp_path).metrics
    before, stopped, resumed = (metrics[iteration]["eval/score"] for iteration in (0, STOP, END))
    assert before < BLIND
    assert stopped > 0.8 and resumed > 0.8
    # The resumed run's first samples come from the trained weights too.
    assert metrics[STOP + 1]["grpo/score/mean"] > 2 * BLIND
