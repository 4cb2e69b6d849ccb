"""Runs with a teacher, against plain transformers in every gradient."""

import math
import shutil

import pytest
import torch

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.config.rules.validate import notices
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.loops.launch import evaluate
from mindspeed_rl_port.storage.checkpoints import list_checkpoints
from tests.oracles.plain_algorithms import distribution, language_model, replay_on_policy
from tests.support.recorded_run import QUESTIONS, policy_folder, read_rows, record, run_config, write_rows
from tests.support.talking_agents import agent_config, qwen3_folder
from tests.support.tiny import TIMEOUT_S, Probe, layout, model_folder

slow = pytest.mark.slow
UNLABELLED = [{"question": question} for question in QUESTIONS[:4]]
ALONE = {"rule_reward": False, "verifier_function": None, "n_samples_per_prompt": 1}


def teacher(family="llama", model=(), **sizes):
    return {"teacher_config": {"load": str(model_folder(family, 3, **dict(model))), **layout(**sizes)[0]}}


def matching_run(config):
    assert config.generate.sampling_config.temperature == 0.7
    run = record(config)
    return run, replay_on_policy(config, run)


def test_alone_under_tp2_and_cp2_with_a_teacher_of_another_family_and_layout(tmp_path):
    sections = teacher("deepseek_v3", pp=2, ep=2)
    sizes = {"tp": 2, "sp": True, "cp": 2}
    config = run_config(
        tmp_path, "ray_grpo", UNLABELLED, run={"train_iters": 2}, rl=ALONE, sections=sections, **sizes
    )
    assert list(config.roles) == ["actor", "teacher"] and config.roles["teacher"].layout.num_ranks == 4
    run, _ = matching_run(config)
    assert run.metrics[2]["train/skipped_samples"] == 0 and run.metrics[2]["distill/reverse_kl"] > 0.1
    assert run.metrics[2].keys().isdisjoint({"grpo/score/mean", "reward/flat_groups"})


@pytest.mark.parametrize(
    ("stage", "rl", "rows"),
    [
        ("ray_grpo", {"init_kl_coef": 0.1, "mini_batch_size": 2}, 128),
        pytest.param("ray_grpo", {"policy_loss": "cispo", "epochs": 2}, 101, marks=slow),
        pytest.param("ray_ppo", {"gamma": 0.9, "use_integrated_worker": False}, 101, marks=slow),
    ],
)
def test_added_to_rewards(tmp_path, stage, rl, rows):
    """The first teacher's embedding is padded further than the actor's."""
    sections = teacher("qwen3_moe", {"vocab_size": rows})
    run, _ = matching_run(run_config(tmp_path, stage, rl=rl | {"distill_coef": 0.3}, sections=sections))
    assert len({row["reward"] for row in run.rollouts(1)}) > 1


def test_a_teacher_on_devices_of_its_own(tmp_path):
    rl = ALONE | {"use_integrated_worker": False, "teacher_resource": {"num_npus": 2}}
    config = run_config(tmp_path, "ray_grpo", UNLABELLED, rl=rl, sections=teacher())
    assert {name: role.layout.num_ranks for name, role in config.roles.items()} == {"actor": 1, "teacher": 2}
    matching_run(config)


def test_equal_rewards_are_neither_filtered_nor_skipped_and_padding_ids_are_rated(tmp_path, capsys):
    rl = {"verifier_function": ["format"], "filter_groups_enable": True, "max_empty_iterations": 1}
    config = run_config(tmp_path, "ray_dapo", model=policy_folder(vocab_size=128), rl=rl, sections=teacher())
    run, _ = matching_run(config)
    names = ("reward/flat_groups", "train/samples", "train/skipped_samples")
    assert [run.metrics[1][name] for name in names] == [1, 12, 0]
    assert max(max(row["response_ids"]) for row in run.rollouts(1)) > 101
    assert "teach nothing" not in capsys.readouterr().out


def test_the_length_penalty_trains_without_a_verifier_and_says_so(tmp_path):
    rl = ALONE | {"n_samples_per_prompt": 4, "overlong_buffer_enable": True, "overlong_buffer": 4}
    config = run_config(tmp_path, "ray_dapo", UNLABELLED, rl=rl, sections=teacher())
    assert any("The length penalty is a reward too" in notice for notice in notices(config))
    rows, free = matching_run(config)[0].rollouts(1), config.max_response_tokens - 4
    rewards = [row["reward"] for row in rows]
    assert rewards == [min(free - len(row["response_ids"]), 0) / 4 for row in rows] and len(set(rewards)) > 1


def test_with_lora_and_the_actor_as_its_own_reference(tmp_path):
    rl, run = (
        {"init_kl_coef": 0.1, "distill_coef": 0.5},
        {"train_iters": 2, "lora_target_modules": ["all-linear"]},
    )
    config = run_config(tmp_path, "ray_grpo", run=run, rl=rl, sections=teacher())
    assert config.reference_is_actor and not config.roles["teacher"].has_adapters
    assert all(".lora_" in name for name in matching_run(config)[0].steps("actor")[1]["gradients"])


@slow
def test_stale_samples(tmp_path):
    model, run = model_folder("qwen3", eos_token_id=[2, 3, 4, 5]), {"train_iters": 3}
    rl, sampling = ALONE | {"max_staleness": 2}, {"max_tokens": 80}
    config = run_config(tmp_path, "ray_grpo", UNLABELLED, model, run, rl, sampling, sections=teacher())
    _, replayed = matching_run(config)
    assert any(row["lag"].any() for rows in replayed.values() for row in rows)


def talking_teacher(folder):
    shutil.copytree(qwen3_folder(), folder)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(model_folder("qwen3_moe", 3, vocab_size=640) / name, folder)
    return {"teacher_config": {"load": str(folder)}}


@pytest.mark.parametrize(
    ("agent", "sizes"), [("unscored", {}), pytest.param("every_shape", {"tp": 2, "cp": 2}, marks=slow)]
)
def test_an_agent_needs_no_reward_and_may_give_one(tmp_path, agent, sizes):
    held_out = {"valid_data_path": write_rows(tmp_path / "valid.jsonl", UNLABELLED[:2])}
    rl, sections = ALONE | {"n_samples_per_prompt": 2}, talking_teacher(tmp_path / "teacher")
    run, _ = matching_run(agent_config(tmp_path, agent, run=held_out, rl=rl, sections=sections, **sizes))
    metrics = run.metrics[1]
    assert (metrics["reward/failed"], metrics["eval/failed"], metrics["turns/mean"]) == (0, 0, 5)
    assert ("eval/score" in metrics) == ("grpo/score/mean" in metrics) == (agent == "every_shape")
    (checkpoint,) = list_checkpoints(tmp_path / "run")[0]
    assert checkpoint.score == metrics.get("eval/score", -metrics["eval/reverse_kl"])


def held_out_config(folder, run=(), **sections):
    run = {"valid_data_path": write_rows(folder / "valid.jsonl", UNLABELLED), **dict(run)}
    return run_config(
        folder, "ray_grpo", UNLABELLED, run=run, rl=ALONE | {"eval_samples": 2}, sections=sections
    )


@torch.no_grad()
def test_evaluation_gives_the_reverse_kl_of_sampled_answers(tmp_path):
    config = held_out_config(tmp_path, **teacher())
    with ForkedCluster(TIMEOUT_S) as cluster:
        scores = evaluate(config, cluster, Probe)
    models = [language_model(role.load) for role in config.roles.values()]
    kl, tokens = torch.zeros(4), torch.zeros(4)
    for row in read_rows(tmp_path / "run/eval/iter_0000000.jsonl"):
        if not row["greedy"]:
            ours, theirs = (distribution(m, row["prompt_ids"], row["response_ids"], 0.7)[0] for m in models)
            kl[row["group"]] += (ours - theirs).sum()
            tokens[row["group"]] += len(ours)
    mean = (kl.sum() / tokens.sum()).item()
    error = math.sqrt(4 / 3 * (kl - mean * tokens).square().sum()) / tokens.sum().item()
    expected = {"eval/reverse_kl": mean, "eval/reverse_kl_stderr": error, "eval/failed": 0}
    assert scores == pytest.approx(expected, rel=1e-4)


def test_distillation_alone_shows_its_answers_without_a_reward(tmp_path, capsys):
    record(held_out_config(tmp_path, {"train_iters": 1}, **teacher()))
    shown = capsys.readouterr().out
    assert "| Response: " in shown and "| Before: " in shown and "| After: " in shown
    assert "Reward" not in shown and "NaN" not in shown


@slow
def test_the_lowest_reverse_kl_is_the_best_checkpoint_and_another_teacher_is_another_run(tmp_path, capsys):
    settings = {"train_iters": 4, "eval_interval": 1, "save_interval": 1, "keep_checkpoints": 1, "lr": 0.3}
    run = record(held_out_config(tmp_path, settings, **teacher()))
    best = min(range(1, 5), key=lambda iteration: run.metrics[iteration]["eval/reverse_kl"])
    assert {each.iteration for each in list_checkpoints(tmp_path / "run")[0]} == {best, 4}
    assert "reverse KL" in capsys.readouterr().out
    assert "Reverse KL to the teacher" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(UserError, match="the teacher's model changed"):
        record(held_out_config(tmp_path, settings | {"train_iters": 5}, **teacher("qwen2")))


@slow
def test_a_run_does_not_gain_a_teacher_unnoticed(tmp_path):
    record(run_config(tmp_path, "ray_grpo", rl={"init_kl_coef": 0}))
    with pytest.raises(UserError, match="the teacher: false -> true"):
        record(run_config(tmp_path, "ray_grpo", run={"train_iters": 2}, sections=teacher()))
