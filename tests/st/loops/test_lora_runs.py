"""Whole runs of each algorithm with LoRA, against transformers with PEFT in every gradient."""

import pytest
from transformers import AutoTokenizer

from tests.oracles.plain_algorithms import (
    dpo_objective,
    language_model,
    replay_offline,
    replay_on_policy,
    sft_objective,
)
from tests.support.recorded_run import LAYOUTS, policy_folder, record, run_config
from tests.support.tiny import layout

LORA = {"lora_target_modules": "linear_qkv,o_proj,up_proj,down_proj", "lora_r": 4, "train_iters": 3}
OFFLOAD = {"offload_train_param": True, "offload_train_grad": True, "offload_train_optimizer": True}
PAIRS = [("what is it?", "a cat", "no idea at all"), ("b", "yes, gladly", "n")]
slow = pytest.mark.slow


def matching_run(config):
    run = record(config)
    replay_on_policy(config, run)
    return run


def ids(text):
    return AutoTokenizer.from_pretrained(policy_folder()).encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3", {}),
        pytest.param("qwen3", LAYOUTS["tp2-sp-cp2"], marks=slow),
        pytest.param("deepseek_v3", LAYOUTS["pp2-dp2"] | {"ep": 2}, marks=slow),
    ],
    ids=["one-rank", "tp2-sp-cp2", "mla-pp2-ep2"],
)
def test_grpo_takes_its_reference_from_the_actor(tmp_path, family, sizes):
    keys = LORA | ({"lora_target_modules": "all-linear"} if family == "deepseek_v3" else {})
    rl, model = {"mini_batch_size": 2, "init_kl_coef": 0.5}, policy_folder(family=family)
    config = run_config(tmp_path, "ray_grpo", model=model, run=keys, rl=rl, **sizes)
    assert config.reference_is_actor
    assert matching_run(config).metrics[3]["actor/kl_loss"] > 1e-4


@slow
def test_a_reference_that_is_another_model(tmp_path):
    run = LORA | {"ref_model": str(policy_folder(seed=1))}
    config = run_config(tmp_path, "ray_grpo", run=run, rl={"init_kl_coef": 0.1})
    assert not config.reference_is_actor
    matching_run(config)


@slow
def test_dapo_with_everything_offloaded(tmp_path):
    rl = {"clip_higher_enable": True, "filter_groups_enable": True, "epochs": 2}
    sections = {"generate_config": OFFLOAD | {"sampling_config": {"max_tokens": 10}}}
    optimizer = {"use_distributed_optimizer": True, "swap_optimizer": True}
    matching_run(run_config(tmp_path, "ray_dapo", run=LORA, rl=rl, sections=sections, dp=2, **optimizer))


@slow
@pytest.mark.parametrize("adapted", [True, False], ids=["adapted-critic", "whole-critic"])
def test_ppo(tmp_path, adapted):
    sizes = {"tp": 2, "sp": True} if adapted else {}
    sections = {"critic_config": layout(**sizes)[0] | ({} if adapted else {"lora_target_modules": []})}
    rl = {"use_kl_in_reward": True, "init_kl_coef": 0.1}
    run = matching_run(run_config(tmp_path, "ray_ppo", run=LORA, rl=rl, sections=sections, **sizes))
    trained = run.steps("critic")[0]["gradients"].keys()
    assert "score.weight" in trained and ("model.norm.weight" in trained) != adapted


@slow
@pytest.mark.parametrize("integrated", [True, False], ids=["one-worker", "roles-apart"])
def test_dpo_takes_its_reference_from_the_actor(tmp_path, integrated):
    rows = [dict(zip(("question", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]
    pairs = [(ids(prompt), *(ids(text + "<|im_end|>") for text in answers)) for prompt, *answers in PAIRS]
    rl = {"beta": 0.3, "use_integrated_worker": integrated}
    config, reference = (
        run_config(tmp_path, "dpo", rows, run=LORA, rl=rl, pp=2),
        language_model(policy_folder()),
    )
    assert config.reference_is_actor
    replay_offline(config, record(config), lambda model: dpo_objective(model, reference, pairs, 0.3)[0])


@slow
def test_sft(tmp_path):
    rows = [{"question": prompt, "answer": answer} for prompt, answer, _ in PAIRS]
    turns = [[(ids(row["question"]), False), (ids(row["answer"] + "<|im_end|>"), True)] for row in rows]
    config = run_config(tmp_path, "sft", rows, run=LORA, cp=2)
    replay_offline(config, record(config), lambda model: sft_objective(model, turns))
