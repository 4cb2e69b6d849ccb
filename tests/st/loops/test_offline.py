"""DPO and SFT through the real trainer, against plain transformers in every gradient."""

import functools
import random
import string
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from mindspeed_rl_port.errors import UserError
from tests.oracles.plain_algorithms import (
    assert_same_gradients,
    dpo_objective,
    language_model,
    replay_offline,
    sft_objective,
)
from tests.support.paths import ROOT
from tests.support.processes import isolated
from tests.support.recorded_run import LAYOUTS, Recording, policy_folder, record, run_config, write_rows

each_layout = pytest.mark.parametrize("sizes", LAYOUTS.values(), ids=LAYOUTS)
END = "<|im_end|>"
PAIRS = [("what is it?", "a cat", "no idea at all"), ("b", "yes, gladly", "n"), ("2+2", "4", "22")]
CONVERSATIONS = [["Hi", "Hello"], ["1+1?", "2", "and doubled?", "That is 4"], ["a", "b", "c", "d", "e", "f"]]


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(policy_folder())


def ids(text):
    return tokenizer().encode(text, add_special_tokens=False)


def pair_rows(pairs):
    return [dict(zip(("question", "chosen", "rejected"), pair, strict=True)) for pair in pairs]


def pair_ids(pairs):
    return [(ids(prompt), ids(chosen + END), ids(rejected + END)) for prompt, chosen, rejected in pairs]


def dpo_config(folder, pairs, run=None, **others):
    settings = {"ref_model": str(policy_folder(seed=1))} | (run or {})
    return run_config(folder, "dpo", pair_rows(pairs), run=settings, **others)


def plain_dpo(pairs, beta=0.1):
    reference = language_model(policy_folder(seed=1))
    return lambda model: dpo_objective(model, reference, pair_ids(pairs), beta)


@each_layout
def test_dpo(tmp_path, sizes):
    held_out = [("so?", "fine", "bad"), ("and", "this", "not that"), ("x", "y", "z")]
    settings = {"train_iters": 2, "valid_data_path": write_rows(tmp_path / "test.jsonl", pair_rows(held_out))}
    config = dpo_config(tmp_path, PAIRS, settings, rl={"beta": 0.3}, **sizes)
    run, objective = record(config), plain_dpo(PAIRS, 0.3)
    models = replay_offline(config, run, lambda model: objective(model)[0])
    for iteration in (0, 2):
        logged = [run.metrics[iteration][name] for name in ("eval/loss", "eval/accuracy")]
        expected = [value.item() for value in plain_dpo(held_out, 0.3)(models[iteration])]
        assert logged == pytest.approx(expected, rel=1e-4)
    # Each prompt counts once, but for its last token, which leads into both responses.
    once = sum(len(prompt) - 1 + len(chosen) + len(rejected) for prompt, chosen, rejected in pair_ids(PAIRS))
    assert run.metrics[1]["tokens/useful"] == once


UNEVEN = [("q", "a" * (won - 1), "b" * (lost - 1)) for won, lost in [(3, 14), (13, 4), (7, 7)]]


@pytest.mark.parametrize("sizes", [{"dp": 2}, {"dp": 2, "cp": 2}], ids=["dp2", "dp2-cp2"])
def test_a_token_budget_never_splits_a_pair(tmp_path, sizes):
    """No two of these pairs fit one micro-batch, but three of their responses would."""
    rl = {"use_dynamic_bsz": True, "max_packing_token_size": 30}
    config, objective = dpo_config(tmp_path, UNEVEN, {"seq_length": 15}, rl=rl, **sizes), plain_dpo(UNEVEN)
    replay_offline(config, record(config), lambda model: objective(model)[0])


def test_a_budget_below_the_longest_allowed_pair_is_refused(tmp_path):
    with pytest.raises(UserError, match="longest allowed pair has 30 tokens"):
        record(dpo_config(tmp_path, UNEVEN, {"seq_length": 15}, rl={"max_packing_token_size": 18}))
    assert not (tmp_path / "run").exists()


def test_dpo_under_torchrun(tmp_path):
    config = dpo_config(tmp_path, PAIRS, dp=2)
    (tmp_path / "pairs.yaml").write_text(config.to_yaml())
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    script = [ROOT / "cli" / "train_dpo.py", "--config-dir", tmp_path]
    command = [*isolated(), *torchrun, "--master-port=29500", *script, "--config-name", "pairs"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr

    model = language_model(policy_folder())
    loss = plain_dpo(PAIRS)(model)[0]
    loss.backward()
    norm = sum(weight.grad.square().sum() for weight in model.parameters()).sqrt()
    logged = [Recording(tmp_path).metrics[1][name] for name in ("ranks", "actor/loss", "actor/grad_norm")]
    assert logged == pytest.approx([2, loss.item(), norm.item()], rel=1e-4)
    assert (tmp_path / "run" / "hf" / "config.json").exists()


def chatml_turns(conversation):
    turns = []
    for question, answer in zip(conversation[::2], conversation[1::2], strict=True):
        opening = "\n" * bool(turns) + f"<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n"
        turns += [(ids(opening), False), (ids(answer + END), True)]
    return turns


@pytest.mark.parametrize(
    ("sizes", "token_level"),
    [*((sizes, True) for sizes in LAYOUTS.values()), ({"dp": 2}, False)],
    ids=[*LAYOUTS, "mean-of-sequences"],
)
def test_sft_learns_only_the_assistants_turns(tmp_path, sizes, token_level):
    rows = [
        {
            "messages": [
                {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)
            ]
        }
        for turns in CONVERSATIONS
    ]
    held_out = write_rows(tmp_path / "test.jsonl", rows[1:])
    settings = {"train_iters": 2, "prompt_type": None, "valid_data_path": held_out}
    config = run_config(tmp_path, "sft", rows, run=settings, rl={"token_level_loss": token_level}, **sizes)
    run, conversations = record(config), [chatml_turns(turns) for turns in CONVERSATIONS]
    models = replay_offline(config, run, lambda model: sft_objective(model, conversations, token_level))
    expected = sft_objective(models[2], conversations[1:], token_level).item()
    assert run.metrics[2]["eval/loss"] == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def long_context():
    """After a prompt of one token, the model's inputs and the responses both have these lengths."""
    letters = random.Random(0)
    answers = ["".join(letters.choices(string.ascii_letters, k=n - 1)) for n in (1, 2, 7, 1001, 8191)]
    folder = policy_folder(family="qwen2", num_hidden_layers=1)
    model = language_model(folder)
    sft_objective(model, [[(ids("q"), False), (ids(answer + END), True)] for answer in answers]).backward()
    return folder, [{"question": "q", "answer": answer} for answer in answers], model


@pytest.mark.parametrize("algo", ["ring", "ulysses"])
@pytest.mark.parametrize("cp", [3, 4, pytest.param(8, marks=pytest.mark.slow)])
def test_long_context_sft(tmp_path, long_context, cp, algo):
    folder, rows, model = long_context
    run = record(run_config(tmp_path, "sft", rows, folder, {"seq_length": 8192}, cp=cp, algo=algo))
    assert run.metrics[1]["tokens/useful"] == 1 + 2 + 7 + 1001 + 8191
    print(f"worst gradient error {assert_same_gradients(run.steps('actor')[0], model):.1e}")
