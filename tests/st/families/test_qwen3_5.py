"""Qwen3.5 and Qwen3-Next around their delta nets: published files, norms, roles, LoRA and refusals."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.models.layers import ZeroCentredNorm
from mindspeed_rl_port.storage.checkpoints import find_checkpoint
from tests.oracles.plain_algorithms import classifier, replay_on_policy
from tests.support import adapters
from tests.support.published_qwen3_5 import (
    IMAGE_TOKEN,
    PROCESSOR_FILES,
    published_folder,
    tensors_in,
    whole_model,
)
from tests.support.recorded_run import STOPS, policy_folder, record, run_config
from tests.support.resumable import differing, resumable_config, run, run_until
from tests.support.tiny import actor_source, assert_matches, layout, make_config, model_folder, running_actor

DENSE, EXPERTS = "qwen3_5", "qwen3_5_moe"
BF16 = {"dtype": torch.bfloat16}
LORA = {"lora_target_modules": ["all-linear"], "lora_r": 4, "lora_alpha": 6}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def changed_tensors(export, folder):
    """Everything else about the two folders must be the same."""
    ours, theirs = tensors_in(export), tensors_in(folder)
    assert {n: (t.dtype, t.shape) for n, t in ours.items()} == {
        n: (t.dtype, t.shape) for n, t in theirs.items()
    }
    configs = [json.loads((each / "config.json").read_text()) for each in (export, folder)]
    assert configs[0] == configs[1] and not any(path.is_dir() for path in export.iterdir())
    assert all((export / name).read_bytes() == (folder / name).read_bytes() for name in PROCESSOR_FILES)
    return {name for name in theirs if not torch.equal(ours[name], theirs[name])}


def text_tensors(folder):
    return {name for name in tensors_in(folder) if not name.startswith(("model.visual.", "mtp."))}


@torch.no_grad()
def logits_on_an_image(folder):
    model, report = whole_model(folder)
    assert not any(report.values())
    ids = torch.tensor([[20, 98, *[IMAGE_TOKEN] * 4, 99, 21]])
    image = {
        "pixel_values": torch.linspace(-1, 1, 16 * 12).view(16, 12),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    return model(input_ids=ids, mm_token_type_ids=(ids == IMAGE_TOKEN).int(), **image).logits


@pytest.mark.parametrize(
    ("model_type", "form", "sizes"),
    [
        (EXPERTS, BF16, {"tp": 2, "sp": True}),
        slow(EXPERTS, BF16 | {"stacked": False, "fp32": ()}, {"dp": 2, "ep": 2, "pp": 2}),
        slow(DENSE, BF16 | {"tied": True}, {"tp": 2, "pp": 2}),
        slow(DENSE, {}, {}),
    ],
)
def test_a_published_folder_comes_back_bit_for_bit(tmp_path, model_type, form, sizes):
    folder, export = published_folder(tmp_path / "model", model_type, **form), tmp_path / "run/hf"
    run(run_config(tmp_path, "sft", model=folder, run={"train_iters": 0, "bf16": "dtype" in form}, **sizes))
    assert changed_tensors(export, folder) == set()
    is_stacked = "model.language_model.layers.0.mlp.experts.down_proj" in tensors_in(export)
    assert is_stacked == (model_type == EXPERTS and "stacked" not in form)
    assert torch.equal(logits_on_an_image(export), logits_on_an_image(folder))
    assert json.loads((export / "generation_config.json").read_text())["eos_token_id"] == STOPS


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_qwen3_next_comes_back_with_its_prediction_layer(tmp_path, dtype):
    folder = shutil.copytree(model_folder("qwen3_next"), tmp_path / "model")
    tensors = tensors_in(folder) | {"mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(4, 32)}
    save_file(tensors := {name: t.to(dtype) for name, t in tensors.items()}, folder / "model.safetensors")
    settings = {"train_iters": 0, "bf16": dtype == torch.bfloat16}
    run(run_config(tmp_path, "sft", model=folder, run=settings, tp=2, sp=True))
    torch.testing.assert_close(tensors_in(tmp_path / "run/hf"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "stage", "sizes"),
    [
        (DENSE, "sft", {}),
        slow(EXPERTS, "ray_grpo", {"dp": 2, "tp": 2, "sp": True, "ep": 2, "use_distributed_optimizer": True}),
    ],
)
def test_the_tower_outlasts_a_resume_and_the_input(tmp_path, model_type, stage, sizes):
    folder = published_folder(tmp_path / "model", model_type, **BF16)
    whole, broken = (
        resumable_config(tmp_path / name, stage, {"bf16": True, "adam_eps": 1e-8}, model=folder, **sizes)
        for name in "ab"
    )
    run(whole)
    run_until(broken, 2)
    run(broken)
    assert differing(tmp_path / "a/run", tmp_path / "b/run") == []
    folder = folder.rename(tmp_path / "moved")
    assert changed_tensors(tmp_path / "b/run/hf", folder) == text_tensors(folder)
    assert main(["export", str(tmp_path / "b/run"), str(tmp_path / "again")]) == 0
    assert changed_tensors(tmp_path / "again", tmp_path / "b/run/hf") == set()

    checkpoint = find_checkpoint(tmp_path / "b/run").path / "actor"
    run(run_config(tmp_path / "next", "sft", model=checkpoint, run={"train_iters": 0, "bf16": True}))
    assert changed_tensors(tmp_path / "next/run/hf", tmp_path / "again") == set()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [DENSE, EXPERTS])
def test_gradients_from_a_published_folder_under_weight_decay(tmp_path, model_type):
    """Decay would pull a zero-centred norm towards 1, and any other towards 0. Neither gets any."""
    assert_matches(published_folder(tmp_path, model_type), tp=2, sp=True, weight_decay=0.5)


def test_a_zero_centred_norm_is_transformers_own_in_bf16():
    """Most of these weights would vanish from a bf16 sum with 1."""
    torch.manual_seed(0)
    config = SimpleNamespace(params_dtype=torch.bfloat16, sequence_parallel=False)
    norms = ZeroCentredNorm(config, 64, 1e-6), Qwen3_5RMSNorm(64, 1e-6).bfloat16()
    weight, hidden, grad = 0.002 * torch.randn(64), *torch.randn(2, 50, 64).bfloat16()
    results = []
    for norm in norms:
        norm.weight.data.copy_(weight)
        output = norm(hidden.requires_grad_())
        results.append([output, *torch.autograd.grad(output, (hidden, norm.weight), grad)])
    assert torch.equal(results[0][0], results[1][0])
    assert all((ours != theirs).float().mean() < 0.002 for ours, theirs in zip(*results, strict=True))
    rounded = torch.rms_norm(hidden.float(), (64,), (1 + weight.bfloat16()).float(), 1e-6).bfloat16()
    assert (rounded != results[1][0]).float().mean() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "fields", "sizes"),
    [("qwen3_5_text", {}, {"tp": 2}), ("qwen3_next", {"mlp_only_layers": [0, 1]}, {"cp": 2})],
)
def test_ppo_with_a_critic_and_a_reward_model(tmp_path, family, fields, sizes):
    """The plain replay takes no stacked experts, so only the reward model has any."""
    kind, keys = AutoModelForSequenceClassification, layout(**sizes)[0]
    scorer = policy_folder(3, family, kind=kind, num_labels=1, pad_token_id=5)
    sections = {"critic_config": keys | {"lr": 0.01}, "reward_config": keys | {"load": str(scorer)}}
    rl = {"rule_reward": False, "reward_resource": {"num_npus": 2}}
    model = policy_folder(family=family, **fields)
    config = run_config(tmp_path, "ray_ppo", model=model, rl=rl, sections=sections, **sizes)
    replay_on_policy(config, recorded := record(config))
    plain = classifier(scorer)
    for row in recorded.rollouts(1):
        score = plain(torch.tensor([row["prompt_ids"] + row["response_ids"]])).logits.item()
        assert row["reward"] == pytest.approx(score, abs=1e-4)
    assert main(["export", str(find_checkpoint(tmp_path / "run").path / "critic"), str(tmp_path / "v")]) == 0
    critic, report = kind.from_pretrained(tmp_path / "v", output_loading_info=True)
    assert not any(report.values()) and critic.config.architectures == [type(critic).__name__]


@pytest.mark.slow
def test_a_critic_starts_from_a_published_folder_and_leaves_the_tower_out(tmp_path):
    run(run_config(tmp_path, "ray_ppo", model=published_folder(tmp_path / "model", EXPERTS)))
    assert main(["export", str(find_checkpoint(tmp_path / "run").path / "critic"), str(tmp_path / "v")]) == 0
    names = tensors_in(tmp_path / "v")
    assert "score.weight" in names and not any("visual" in name or "language" in name for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "sizes"), [(DENSE, {"tp": 2}), (EXPERTS, {"dp": 2, "ep": 2})])
def test_peft_opens_the_adapter_and_the_merged_model_has_the_tower(tmp_path, model_type, sizes):
    folder, keys = published_folder(tmp_path / "model", model_type), LORA | {"train_iters": 3, "lr": 0.05}
    run(run_config(tmp_path, "sft", model=folder, run=keys, **sizes), adapters.ScoringWorker)
    trained, base = adapters.trainers_log_probs(tmp_path), adapters.plain_log_probs(folder)
    by_peft = adapters.open_with_peft(tmp_path / "run/adapter")
    adapters.assert_same_change(adapters.log_probs(by_peft), trained, base)
    if model_type == DENSE:  # vLLM builds the whole model too, and passes over names that it lacks
        with_tower = PeftModel.from_pretrained(whole_model(folder)[0], tmp_path / "run/adapter")
        adapters.assert_same_change(adapters.log_probs(with_tower), trained, base)
    adapters.assert_same_change(adapters.log_probs(whole_model(tmp_path / "run/hf")[0]), trained, base)
    with running_actor(make_config(tmp_path / "run/adapter", "sft", run=keys)) as actor:
        adapters.assert_same_change(np.concatenate(actor.infer(adapters.SAMPLES)), trained, base)
    changed = changed_tensors(tmp_path / "run/hf", folder)
    assert changed == {name for name in text_tensors(folder) if "proj" in name}


@pytest.mark.slow
def test_an_adapter_that_peft_trained_on_the_whole_model_loads(tmp_path):
    folder, targets = published_folder(tmp_path / "model", DENSE), ["in_proj_qkv", "in_proj_a", "q_proj"]
    kind = AutoModelForImageTextToText
    model = adapters.save_with_peft(folder, tmp_path / "adapter", kind, target_modules=targets)
    for keys in ({}, LORA | {"lora_target_modules": targets}):
        with running_actor(make_config(tmp_path / "adapter", "sft", run=keys, tp=2)) as actor:
            found = np.concatenate(actor.infer(adapters.SAMPLES))
        adapters.assert_same_change(found, adapters.log_probs(model), adapters.plain_log_probs(folder))


def test_rows_with_images_are_refused(tmp_path):
    rows = [{"question": "What is this?", "answer": "1", "images": images} for images in (["a.png"], [])]
    config = run_config(tmp_path, "sft", rows, model=published_folder(tmp_path / "model", DENSE))
    with pytest.raises(UserError, match=r"1 of 2 rows have something in 'images'\. Images, video and audio"):
        run(config)


@pytest.mark.parametrize(
    ("fields", "keys", "named"),
    [
        ({"linear_num_key_heads": 1}, {"tp": 2}, "linear_num_key_heads = 1"),
        ({"linear_num_value_heads": 6}, {}, "the same number of value heads"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, {}, "'sliding_attention'"),
        ({"attn_output_gate": False}, {}, "attn_output_gate=False"),
        ({"output_gate_type": "sigmoid"}, {}, "output_gate_type='sigmoid'"),
        ({"attention_bias": True}, {}, "attention_bias=True"),
        ({"norm_topk_prob": False}, {}, "norm_topk_prob=False"),
        ({}, {"tp": 2, "sp": False}, "sequence_parallel"),
        (
            {"linear_num_key_heads": 1},
            {"dp": 2, "sections": {"generate_config": {"backend": "vllm", "infer_tensor_parallel_size": 2}}},
            "vLLM's tensor parallelism",
        ),
        (
            {},
            {"lora_target_modules": "in_proj_z", "sections": {"generate_config": {"backend": "vllm"}}},
            "in_proj_z without in_proj_qkv",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, fields, keys, named):
    text = json.loads((model_folder("qwen3_5_moe_text") / "config.json").read_text()) | fields
    (tmp_path / "config.json").write_text(json.dumps({"model_type": EXPERTS, "text_config": text}))
    with pytest.raises(UserError, match=named):
        actor_source(make_config(tmp_path, **{"sp": "tp" in keys} | keys))
