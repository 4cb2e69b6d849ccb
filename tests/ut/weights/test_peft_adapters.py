"""Adapters that PEFT wrote: each field gives PEFT's log-probs, or is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.run.architectures import architectures_of
from tests.support.adapters import (
    SAMPLES,
    assert_same_change,
    edit_config,
    log_probs,
    plain_log_probs,
    save_with_peft,
)
from tests.support.tiny import actor_source, make_config, model_folder

TIED = {"tie_word_embeddings": True}
STACKED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# The family, changes to its config, and PEFT's fields.
WORKING = {
    "plain": ("llama", {}, {}),
    "bin": ("qwen3", {}, {"safetensors": False}),
    "rslora": ("qwen2", {}, {"use_rslora": True}),
    "dora": ("qwen2", {}, {"use_dora": True}),
    "patterns": ("qwen2", {}, {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 20}}),
    "layers": ("qwen2", {}, {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]}),
    "regex": ("qwen2", {}, {"target_modules": r".*0\.self_attn\.._proj", "exclude_modules": ["k_proj"]}),
    "bias": ("qwen2", {}, {"bias": "all", "target_modules": ["q_proj"]}),
    "saved": ("qwen2", {}, {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
    "saved tied head": ("qwen2", TIED, {"modules_to_save": ["lm_head"]}),
    "ends": ("qwen2", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embedding": ("qwen2", TIED, {"target_modules": ["embed_tokens", "v_proj"]}),
    "gaussian": ("qwen2", TIED, {"init_lora_weights": "gaussian", "lora_dropout": 0.1}),
    "experts and router": ("qwen3_moe", {}, {}),
    "stacked": ("qwen3_moe", {}, {"target_modules": [], "target_parameters": STACKED, "use_rslora": True}),
    "gate and up alone": ("qwen3_moe", {}, {"target_modules": [], "target_parameters": STACKED[:1]}),
    "down alone": ("qwen3_moe", {}, {"target_modules": ["o_proj"], "target_parameters": STACKED[1:]}),
    "transposed": ("gpt_oss", {}, {"target_modules": ["o_proj"], "target_parameters": STACKED}),
    "latent": ("deepseek_v3", {}, {}),
}


def export(*arguments):
    return main(["export", *map(str, arguments)])


@pytest.fixture
def adapter(tmp_path):
    save_with_peft(model_folder(), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("case", WORKING)
def test_the_merged_model_gives_pefts_log_probs(tmp_path, case):
    family, changes, fields = WORKING[case]
    base = model_folder(family, **changes)
    expected = log_probs(save_with_peft(base, tmp_path / "adapter", **fields))
    assert export(tmp_path / "adapter", tmp_path / "merged") == 0
    assert_same_change(plain_log_probs(tmp_path / "merged"), expected, plain_log_probs(base))
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").get_vocab() == (
        AutoTokenizer.from_pretrained(base).get_vocab()
    )


def test_a_reward_adapter_brings_its_head(tmp_path):
    kind, loading = AutoModelForSequenceClassification, {"num_labels": 1}
    model = save_with_peft(model_folder(), tmp_path / "adapter", kind, loading=loading, task_type="SEQ_CLS")
    assert export(tmp_path / "adapter", tmp_path / "merged") == 0
    tokens = torch.tensor(SAMPLES[0].prompt)[None]
    merged = kind.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(tokens).logits, model(input_ids=tokens).logits)
    with pytest.raises(UserError, match=r"score\.weight, which the base lacks"):
        actor_source(make_config(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights=pissa_niter_4"),
        ({"init_lora_weights": "olora"}, "init_lora_weights=olora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"of_a_later_release": 1}, "of_a_later_release"),
        ({"lora_alpha": 0}, "lora_alpha is 0"),
        ({"r": "many"}, "at r: "),
        ({"rank_pattern": {"(": 2}}, "at rank_pattern"),
        ({"r": 2}, "r and rank_pattern give it 2"),
        ({"use_dora": True}, "use_dora=True"),
        ({"target_modules": ["q_proj"]}, "which target_modules leaves out"),
        ({"exclude_modules": ["q_proj"]}, "which exclude_modules leaves out"),
        ({"layers_to_transform": 0}, "which layers_to_transform leaves out"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone/model"}, "base model of the adapter .* is missing"),
    ],
)
def test_what_would_give_another_result_is_refused_by_name(adapter, fields, message):
    edit_config(adapter, **fields)
    with pytest.raises(UserError, match=message):
        actor_source(make_config(adapter))


def test_tied_ends_another_size_and_damaged_files_are_refused(adapter, tmp_path):
    with pytest.raises(UserError, match=r"has shape \[32, 64\] in the base, not \[32, 48\]"):
        actor_source(make_config(adapter, run={"lora_base_model": str(model_folder(intermediate_size=64))}))
    with pytest.raises(UserError, match="which is an adapter too"):
        actor_source(make_config(adapter, run={"lora_base_model": str(adapter)}))
    save_with_peft(
        model_folder(**TIED), tmp_path / "tied", modules_to_save=["embed_tokens"], ensure_weight_tying=True
    )
    with pytest.raises(UserError, match="ensure_weight_tying"):
        actor_source(make_config(tmp_path / "tied"))
    file = adapter / "adapter_model.safetensors"
    for damage, message in [
        (lambda: file.write_bytes(file.read_bytes()[:-9]), "cannot be read"),
        (lambda: save_file({}, file), "holds no LoRA tensors"),
        (file.unlink, "but no adapter_model.safetensors"),
    ]:
        damage()
        with pytest.raises(UserError, match=message):
            actor_source(make_config(adapter))


def test_verls_folder_opens_with_a_base_that_the_user_names(adapter, tmp_path):
    """It has bf16 tensors, all of the dataclass's fields, and the path of a base on another machine."""
    file = adapter / "adapter_model.safetensors"
    save_file({name: tensor.bfloat16().float() for name, tensor in load_file(file).items()}, file)
    assert export(adapter, tmp_path / "expected") == 0
    save_file({name: tensor.bfloat16() for name, tensor in load_file(file).items()}, file)
    edit_config(adapter, base_model_name_or_path="/gone", runtime_config={"ephemeral_gpu_offload": False})
    assert export(adapter, tmp_path / "refused") != 0
    assert export(adapter, tmp_path / "merged", "--base", model_folder()) == 0
    found, expected = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("merged", "expected")
    )
    assert found == expected
    with pytest.raises(UserError, match="lora_base_model"):
        architectures_of(make_config(adapter))
    config = make_config(adapter, run={"lora_base_model": str(model_folder())})
    assert architectures_of(config)["actor"]["hidden_size"] == 32


@pytest.mark.parametrize(("size", "warns"), [(1e-3, True), (0.1, False)])
def test_rounding_to_bf16_is_reported_with_its_size(tmp_path, capsys, size, warns):
    base = shutil.copytree(model_folder(), tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    save_with_peft(base, tmp_path / "adapter", size=size)
    assert export(tmp_path / "adapter", tmp_path / "exact", "--float32") == 0
    assert "Warning" not in capsys.readouterr().out
    assert export(tmp_path / "adapter", tmp_path / "rounded") == 0
    said = capsys.readouterr().out
    before, exact, rounded = (
        torch.cat(
            [t.flatten().float() for _, t in sorted(load_file(tmp_path / name / "model.safetensors").items())]
        )
        for name in ("base", "exact", "rounded")
    )
    assert torch.equal(rounded, exact.bfloat16().float())
    assert json.loads((tmp_path / "rounded/config.json").read_text())["dtype"] == "bfloat16"
    notices = actor_source(make_config(tmp_path / "adapter", run={"bf16": True})).notices
    assert ("rounds the adapter's update" in said) == ("rounds the adapter's" in str(notices)) == warns
    if warns:
        share = int(said.partition("error of ")[2].partition("%")[0]) / 100
        assert share == pytest.approx(float((rounded - exact).norm() / (exact - before).norm()), rel=0.1)


@pytest.mark.parametrize(
    ("fields", "keys", "message"),
    [
        ({}, {"lora_r": 2}, "rank 4, and lora_r is 2. Set lora_r=4"),
        ({}, {"lora_target_modules": ["q_proj"]}, r"Set lora_target_modules=\[down_proj,"),
        (
            {"target_modules": ["q_proj", "v_proj"]},
            {"lora_target_modules": ["linear_qkv"]},
            "an A of its own",
        ),
        ({"use_dora": True}, {}, "it has use_dora"),
        ({"modules_to_save": ["lm_head"]}, {}, "all of lm_head.weight"),
        ({"target_modules": ["embed_tokens"]}, {}, "embed_tokens"),
    ],
)
def test_training_goes_on_only_from_an_adapter_that_the_keys_can_hold(tmp_path, fields, keys, message):
    save_with_peft(model_folder(), tmp_path, **fields)
    with pytest.raises(UserError, match=message):
        actor_source(make_config(tmp_path, run={"lora_target_modules": ["all-linear"], **keys}))
