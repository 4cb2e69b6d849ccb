"""Runs with LoRA: their checkpoints, adapter/ and hf/, and runs that start from an adapter."""

import json
import math
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import mindspeed_rl_port as msrl
from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.loops.launch import evaluate
from mindspeed_rl_port.run.architectures import architectures_of
from mindspeed_rl_port.storage.checkpoints import find_checkpoint
from simulator.tiny_tokenizer import save_tiny_tokenizer
from tests.support.adapters import (
    SAMPLES,
    ScoringWorker,
    assert_same_change,
    edit_config,
    log_probs,
    open_with_peft,
    plain_log_probs,
    save_with_peft,
    trainers_log_probs,
)
from tests.support.mock_hub import RankWithItsOwnCache, mock_hub
from tests.support.paths import FIXTURES
from tests.support.per_rank_writer import write_per_rank
from tests.support.recorded_run import policy_folder, read_rows, run_config
from tests.support.resumable import differing, resumable_config, run, run_until, weights
from tests.support.tiny import TIMEOUT_S, Probe, actor_source, make_config, model_folder, running_actor

slow = pytest.mark.slow
FUSED = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
LORA = {"lora_target_modules": FUSED, "lora_r": 4, "lora_alpha": 6}
ALL = LORA | {"lora_target_modules": ["all-linear"]}


def export(*arguments):
    return main(["export", *map(str, arguments)])


def metrics(folder):
    return read_rows(folder / "run/metrics.jsonl")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished run of three iterations. Copy it before you change it."""
    folder = tmp_path_factory.mktemp("trained")
    run(resumable_config(folder, run=LORA | {"save_interval": 1}), ScoringWorker)
    return folder


def assert_both_folders_are_the_trainer(folder, base):
    expected, before = trainers_log_probs(folder), plain_log_probs(base)
    assert_same_change(log_probs(open_with_peft(folder / "run/adapter")), expected, before)
    assert_same_change(plain_log_probs(folder / "run/hf"), expected, before)


def test_peft_and_transformers_open_a_dense_run(trained):
    assert_both_folders_are_the_trainer(trained, policy_folder())
    by_transformers = AutoModelForCausalLM.from_pretrained(trained / "run/adapter")
    assert_same_change(
        log_probs(by_transformers), trainers_log_probs(trained), plain_log_probs(policy_folder())
    )
    assert all(".lora_" in name for name in weights(trained / "run"))


@pytest.mark.parametrize(
    ("family", "targets", "layout"),
    [
        ("qwen3_moe", ["all-linear"], {"dp": 2, "ep": 2}),
        ("deepseek_v3", ["all-linear"], {}),
        pytest.param("qwen3_moe", ["q_proj", "up_proj"], {}, marks=slow),
        pytest.param("gpt_oss", ["all-linear"], {"tp": 2, "sp": True}, marks=slow),
        pytest.param("gpt_oss", ["down_proj"], {}, marks=slow),
        pytest.param("gpt_oss", ["linear_qkv"], {}, marks=slow),
        pytest.param("qwen3_next", ["all-linear"], {"tp": 2, "sp": True}, marks=slow),
        pytest.param("qwen3_5_moe_text", ["in_proj", "experts.up_proj"], {}, marks=slow),
        pytest.param("deepseek_v3", ["linear_kv_up_proj", "linear_fc1"], {"tp": 2, "sp": True}, marks=slow),
        pytest.param("deepseek_v3", ["shared_experts.up_proj", "mlp.down_proj"], {}, marks=slow),
        pytest.param("deepseek_v3", ["experts.down_proj"], {}, marks=slow),
    ],
)
def test_peft_and_transformers_open_a_run_with_experts(tmp_path, family, targets, layout):
    base, keys = policy_folder(family=family), {"lora_target_modules": targets, "train_iters": 3, "lr": 0.05}
    run(run_config(tmp_path, "sft", model=base, run=LORA | keys, **layout), ScoringWorker)
    assert_both_folders_are_the_trainer(tmp_path, base)
    with running_actor(make_config(tmp_path / "run", "sft", run=LORA | keys)) as actor:
        assert_same_change(
            np.concatenate(actor.infer(SAMPLES)), trainers_log_probs(tmp_path), plain_log_probs(base)
        )


@pytest.mark.parametrize(
    ("stage", "keys", "layout"),
    [
        ("ray_ppo", {}, {}),
        pytest.param(
            "dpo", {"bf16": True, "use_distributed_optimizer": True}, {"dp": 2, "tp": 2}, marks=slow
        ),
        pytest.param("ray_grpo", {"bf16": True, "swap_optimizer": True}, {"pp": 2}, marks=slow),
    ],
)
def test_a_resumed_run_is_bit_identical(tmp_path, stage, keys, layout):
    whole, broken = (resumable_config(tmp_path / name, stage, LORA | keys, **layout) for name in "ab")
    run(whole)
    run_until(broken, 2)
    run(broken)
    assert differing(tmp_path / "a/run", tmp_path / "b/run") == []
    assert (
        len({(tmp_path / name / "run/adapter/adapter_model.safetensors").read_bytes() for name in "ab"}) == 1
    )
    if stage == "ray_ppo":
        critic = find_checkpoint(tmp_path / "a/run").path / "critic"
        assert [name for name in weights(tmp_path / "a/run", "critic") if ".lora_" not in name] == [
            "score.weight"
        ]
        assert export(critic, tmp_path / "merged") == export(critic, tmp_path / "peft", "--adapter") == 0
        kind, tokens = AutoModelForSequenceClassification, torch.tensor(SAMPLES[0].prompt)[None]
        by_peft = peft.PeftModel.from_pretrained(
            kind.from_pretrained(policy_folder(), num_labels=1), tmp_path / "peft"
        )
        torch.testing.assert_close(
            by_peft(input_ids=tokens).logits, kind.from_pretrained(tmp_path / "merged")(tokens).logits
        )


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "sp": True},
        pytest.param({"pp": 2, "dp": 2, "use_distributed_optimizer": True}, marks=slow),
    ],
)
def test_a_run_resumes_under_another_layout(trained, tmp_path, layout):
    save = shutil.copytree(trained / "run", tmp_path / "run")
    shutil.rmtree(save / "checkpoints/iter_0000003")
    before = weights(save)
    run(resumable_config(tmp_path, run=LORA, **layout))
    found = weights(save)
    for name, expected in weights(trained / "run").items():
        assert (found[name] - expected).norm() <= 1e-4 * (expected - before[name]).norm(), name
    assert (save / "previous/1/adapter/adapter_model.safetensors").exists()  # it had lost its checkpoint


def test_the_stored_checkpoint_resumes_to_the_adapter_of_the_unbroken_run(tmp_path, monkeypatch):
    """It was written at TP 2, beside a base that has moved since."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1", tmp_path / "copy"))
    folder = shutil.copytree(FIXTURES / "format_3_lora", tmp_path / "copy", dirs_exist_ok=True)
    before = weights(folder / "lora")
    run(load_config("lora", folder))
    found, unbroken = weights(folder / "lora"), load_file(folder / "lora_iteration_3.safetensors")
    assert found.keys() == unbroken.keys()
    for name, expected in unbroken.items():
        assert (found[name] - expected).norm() <= 1e-4 * (expected - before[name]).norm(), name


def test_a_base_that_is_missing_changed_or_moved_is_noticed(tmp_path, capsys):
    base = shutil.copytree(policy_folder(), tmp_path / "base")
    run(config := run_config(tmp_path, "sft", model=base, run=LORA))
    save, moved = tmp_path / "run", base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="base is not a folder"):
        run(config)
    forms = {"merged": [], "peft": ["--adapter"]}
    for flags in forms.values():
        assert export(save, tmp_path / "out", *flags) != 0
        assert "The base model of the adapter" in capsys.readouterr().err

    tensors = load_file(shutil.copytree(moved, base) / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"][1:] += 1e-3  # as another adapter might, once merged
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(UserError, match="the actor's model changed"):
        run(config)
    for name, flags in forms.items():
        assert export(save, tmp_path / "out", *flags) != 0
        assert "has other weights than the base" in capsys.readouterr().err
        assert export(save, tmp_path / name, "--base", base, *flags) == 0
        assert f"Warning: {base} has other weights than the base" in capsys.readouterr().out

    assert export(save, tmp_path / "out", "--base", moved) == 0
    assert (tmp_path / "out/model.safetensors").read_bytes() == (save / "hf/model.safetensors").read_bytes()
    shutil.rmtree(save / "adapter")
    run(run_config(tmp_path, "sft", model=moved, run=LORA))
    assert json.loads((save / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        moved
    )
    assert f"Saved the adapter to {save / 'adapter'}" in capsys.readouterr().out


def test_export_takes_the_best_checkpoint_and_a_run_that_kept_only_its_adapter(trained, tmp_path):
    save = shutil.copytree(trained / "run", tmp_path / "run")
    best = min(metrics(trained)[1:], key=lambda row: row.get("eval/loss", math.inf))["iteration"]
    assert export(save, tmp_path / "best", "--best", "--adapter") == 0
    stored = weights(save / f"checkpoints/iter_{best:07}")
    found = load_file(tmp_path / "best/adapter_model.safetensors")
    assert all(torch.equal(found[f"base_model.model.{name}"], tensor) for name, tensor in stored.items())
    for name in ("checkpoints", "hf"):
        shutil.rmtree(save / name)
    assert export(save, tmp_path / "merged") == 0
    for file in (trained / "run/hf").iterdir():
        assert (tmp_path / "merged" / file.name).read_bytes() == file.read_bytes(), file.name
    assert export(save, tmp_path / "again", "--adapter") != 0


def test_other_lora_keys_cannot_resume_a_checkpoint(trained, tmp_path):
    shutil.copytree(trained / "run", tmp_path / "run")
    with pytest.raises(UserError, match=r"lora_alpha: 6\S* -> 7"):
        run(resumable_config(tmp_path, run=LORA | {"lora_alpha": 7}))
    for keys in (LORA | {"lora_r": 2}, {}):
        with pytest.raises(UserError, match="with these LoRA keys, has other tensors"):
            run(resumable_config(tmp_path, run=keys | {"resume": "allow_changes"}))


@pytest.mark.parametrize(
    ("family", "fields", "keys", "layout"),
    [
        (
            "qwen2",
            {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "exclude_modules": ["o_proj"]},
            ALL,
            {},
        ),
        ("deepseek_v3", {}, {}, {"tp": 2, "sp": True}),
        pytest.param("qwen2", {"use_dora": True}, {}, {"tp": 2}, marks=slow),
        pytest.param(
            "qwen3_moe",
            {"target_modules": ["gate_proj", "up_proj"]},
            ALL | {"lora_r": 8},
            {"dp": 2, "ep": 2},
            marks=slow,
        ),
    ],
)
def test_the_trainer_gives_pefts_log_probs_merged_or_not(tmp_path, family, fields, keys, layout):
    expected = log_probs(save_with_peft(model_folder(family), tmp_path, **fields))
    with running_actor(make_config(tmp_path, "sft", run=keys, **layout)) as actor:
        assert_same_change(
            np.concatenate(actor.infer(SAMPLES)), expected, plain_log_probs(model_folder(family))
        )


def test_the_reference_is_the_adapter_as_loaded_also_after_a_resume(trained, tmp_path):
    """A reference of its own, with the merged weights, must give the same run."""
    shared = resumable_config(tmp_path / "a", "dpo", LORA, model=trained / "run")
    run_until(shared, 1)
    run(shared)
    run(
        resumable_config(
            tmp_path / "b", "dpo", LORA | {"ref_model": str(trained / "run/hf")}, model=trained / "run"
        )
    )
    losses, expected = ([row["actor/loss"] for row in metrics(tmp_path / name)[1:]] for name in "ab")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[2] != pytest.approx(math.log(2), abs=1e-3)
    config = json.loads((tmp_path / "a/run/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(policy_folder())


@pytest.mark.parametrize(
    ("place", "keys"),
    [
        ("run", {}),
        pytest.param("run/adapter", LORA, marks=slow),
        pytest.param("run/checkpoints/iter_0000003", LORA, marks=slow),
    ],
)
def test_evaluation_gives_the_runs_last_score(trained, tmp_path, place, keys):
    with ForkedCluster(TIMEOUT_S) as cluster:
        scores = evaluate(resumable_config(tmp_path, run=keys, model=trained / place), cluster, Probe)
    first, *_, last = (row["eval/loss"] for row in metrics(trained) if "eval/loss" in row)
    assert abs(scores["eval/loss"] - last) <= 1e-4 * abs(last - first)


@slow
def test_full_training_from_an_adapter_is_that_from_the_merged_model(tmp_path):
    save_with_peft(policy_folder(tie_word_embeddings=True), tmp_path / "adapter", modules_to_save=["lm_head"])
    assert export(tmp_path / "adapter", tmp_path / "merged") == 0
    run(resumable_config(tmp_path / "a", model=tmp_path / "merged"))
    run_until(config := resumable_config(tmp_path / "b", model=tmp_path / "adapter"), 1)
    run(config)
    assert differing(tmp_path / "a/run", tmp_path / "b/run") == []


@slow
def test_a_reward_adapter_scores_as_its_merged_model(tmp_path):
    kind, loading = AutoModelForSequenceClassification, {"num_labels": 1}
    save_with_peft(policy_folder(), tmp_path / "adapter", kind, loading=loading, task_type="SEQ_CLS")
    assert export(tmp_path / "adapter", tmp_path / "merged") == 0
    for name in ("adapter", "merged"):
        sections = {"reward_config": {"load": str(tmp_path / name)}}
        run(run_config(tmp_path / f"by_{name}", "ray_grpo", rl={"rule_reward": False}, sections=sections))
    assert differing(tmp_path / "by_adapter/run", tmp_path / "by_merged/run") == []


@slow
def test_a_base_of_random_weights_is_drawn_again(tmp_path, capsys):
    save_tiny_tokenizer(tmp_path / "tokenizer")
    block = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
    block |= {"num_query_groups": 2, "kv_channels": 16, "padded_vocab_size": 101, "qk_layernorm": True}
    keys = LORA | block | {"seed": 7, "init_method_std": 0.2, "train_iters": 2}
    run(run_config(tmp_path, "sft", model=tmp_path / "tokenizer", run=keys), ScoringWorker)
    assert "PEFT and vLLM cannot" in capsys.readouterr().out
    # A run that goes on from the adapter has another seed and deviation, and the same base.
    run(run_config(tmp_path / "next", "sft", model=tmp_path / "run", run=LORA), ScoringWorker)
    for folder in (tmp_path, tmp_path / "next"):
        np.testing.assert_allclose(plain_log_probs(folder / "run/hf"), trainers_log_probs(folder), rtol=1e-5)


@slow
def test_layers_that_an_adapter_only_padded_can_be_trained(tmp_path):
    keys = LORA | {"lora_target_modules": ["experts.down_proj"], "train_iters": 1}
    run(run_config(tmp_path / "a", "sft", model=policy_folder(family="qwen3_moe"), run=keys))
    keys |= {"lora_target_modules": ["linear_fc1", "linear_fc2"]}
    run(run_config(tmp_path / "b", "sft", model=tmp_path / "a/run/adapter", run=keys))
    for name, learned in (("a", False), ("b", True)):
        tensors = load_file(tmp_path / name / "run/adapter/adapter_model.safetensors")
        assert any(b.any() for tensor, b in tensors.items() if "up_proj.lora_B" in tensor) == learned


@slow
def test_an_adapter_from_the_hub_keeps_the_commit_of_its_base(tmp_path, monkeypatch):
    save_with_peft(policy_folder(), tmp_path / "adapter", safetensors=False)
    edit_config(tmp_path / "adapter", base_model_name_or_path="lab/model")
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        first = hub.push("lab/model", policy_folder())
        hub.push("lab/adapter", tmp_path / "adapter")
        config = resumable_config(tmp_path, run=ALL, model="lab/adapter")
        assert architectures_of(config)["actor"]["model_type"] == "qwen3"
        run(config.replace(run={"exit_duration_in_mins": 1e-6}), RankWithItsOwnCache)
        hub.push("lab/model", policy_folder(seed=1))
        run(config, RankWithItsOwnCache)
        hub.push("lab/both", shutil.copytree(policy_folder(), tmp_path / "adapter", dirs_exist_ok=True))
        assert actor_source(make_config("lab/both")).loaded is None
    written = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert (written["base_model_name_or_path"], written["revision"]) == ("lab/model", first)


@slow
def test_the_python_result_names_the_adapter(tmp_path):
    rows = [{"question": "a", "answer": "1"}] * 2
    keys = {
        "stage": "sft",
        "load": str(policy_folder()),
        "device": "cpu",
        "data_path": rows,
        "train_iters": 1,
    }
    result = msrl.train({"megatron_training": LORA | keys | {"save": str(tmp_path), "global_batch_size": 2}})
    assert (result.model, result.adapter) == (tmp_path / "hf", tmp_path / "adapter")
    assert (result.adapter / "adapter_model.safetensors").exists()


@slow
def test_a_per_rank_checkpoint_serves_as_the_base(tmp_path):
    base = write_per_rank(policy_folder(), tmp_path / "per_rank")
    keys = LORA | {"tokenizer_name_or_path": str(policy_folder()), "train_iters": 2}
    run(run_config(tmp_path, "sft", model=base, run=keys), ScoringWorker)
    assert export(tmp_path / "run", tmp_path / "merged") == 0
    expected, before = trainers_log_probs(tmp_path), plain_log_probs(policy_folder())
    for merged in ("run/hf", "merged"):
        assert_same_change(plain_log_probs(tmp_path / merged), expected, before)
