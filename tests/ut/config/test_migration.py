"""MindSpeed-RL's keys and files, and the differences that `msrl check` lists."""

import re

import pytest
import yaml

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config import preprocess
from mindspeed_rl_port.config.files import PRESETS, read_block
from mindspeed_rl_port.config.load import config_from_dict, load_config
from mindspeed_rl_port.config.mindspeed import keys
from mindspeed_rl_port.config.mindspeed.differences import differences
from mindspeed_rl_port.config.mindspeed.model_blocks import hf_config_from_block
from mindspeed_rl_port.config.rules.validate import notices, validate
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.config.schema.block import ModelBlock
from mindspeed_rl_port.errors import UserError
from tests.support.config_keys import resolved, values_to_try
from tests.support.paths import FIXTURES, ROOT

THEIRS = {
    section: {key: kind for kind, names in kinds.items() for key in names.split()}
    for section, kinds in yaml.safe_load((FIXTURES / "mindspeed_rl_keys.yaml").read_text()).items()
}
FEATURES = ("multimodal training", "msprobe")
OTHER_REFUSALS = ("ai_framework", "attention_dropout", "optimizer", "tokenizer_type", "vocab_extra_ids")


def treatment(section, key):
    base = resolved(section)
    for value in values_to_try(key):
        try:
            config = resolved(section, key, value)
        except UserError as error:
            if refusal := re.match(rf"\S*{key}=.*: (.+) is not supported", str(error)):
                return f"refused: {refusal[1]}"
            continue
        if config != base:
            return "honoured"
        if any(hint.endswith(key) for hint in config.hints):
            assert key in notices(config)[-1]
            return "listed"
    return "ignored"


@pytest.mark.parametrize("section", [name for name in THEIRS if name == "model" or name in keys.SECTIONS])
def test_every_key_is_honoured_listed_or_refused(section):
    space, page = keys.key_space(section), (ROOT / "docs/migration.md").read_text()
    for key, kind in THEIRS[section].items():
        found = treatment(section, key)
        if found == "honoured":  # tests/st/config/test_keys.py shows that each of these has an effect
            assert key in keys.FIELDS[space]
        elif found.startswith("refused"):
            assert found.removeprefix("refused: ") in FEATURES or (key in OTHER_REFUSALS and key in page), key
        elif key in ("lora_r", "lora_alpha"):  # until lora_target_modules switches LoRA on
            assert found == "listed"
        elif key in keys.SETTLED.get(space, "").split():
            assert found == "listed" and f"`{key}`" in page, key
        elif key not in keys.FEATURE_SETTINGS.get(space, "").split():
            idle = f"{section}.{key}" in (
                "critic_config.save",
                "critic_config.finetune",
                "critic_config.no_load_optim",
            )
            assert (found, kind) == ("listed", "H") or idle or key == "reward_resource.num_npus", (key, found)


def architecture(block):
    try:
        config = config_from_dict({"megatron_training": {"model": "mine"}, "model": {"mine": block}})
        return hf_config_from_block(config.actor)
    except UserError as error:
        return "not valid" if str(error).startswith("model.mine.") else "refused"


def test_every_key_of_a_model_block_changes_the_architecture_or_refuses_a_value():
    qwen, deepseek = (read_block(name, [PRESETS]) for name in ("qwen25_7b", "deepseekv3_671b"))
    llama = qwen | {"add_qkv_bias": None, "rope_scaling_type": "llama3", "rope_scaling_factor": 8}
    llama |= {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    learned_positions = qwen | {"position_embedding_type": "learned_absolute"}
    blocks = [(block, architecture(block)) for block in (deepseek, qwen, llama, learned_positions)]
    idle = [
        key
        for key in ModelBlock.model_fields
        if all(
            architecture(block | {key: value}) in (base, "not valid")
            for block, base in blocks
            for value in values_to_try(key)
        )
    ]
    assert not idle


def test_every_preprocessing_key_is_known():
    known = {*preprocess.PreprocessConfig.model_fields, *preprocess._HINTS.split(), *preprocess._REFUSALS}
    assert THEIRS["datasets"].keys() <= known


def test_every_environment_variable_is_set_or_named(tmp_path):
    names = [key.removeprefix("env_vars.") for key in THEIRS["runtime_env"]]
    (tmp_path / "env.yaml").write_text(yaml.safe_dump({"env_vars": dict.fromkeys(names, "1")}))
    given, said = runtime_environment(resolved("rl_config", "runtime_env_path", str(tmp_path / "env.yaml")))
    assert all(name in given or name in said[0] for name in names)


def test_keys_that_stand_for_others():
    assert resolved("megatron_training", "skip_train", True).run.train_iters == 0
    assert resolved("megatron_training", "pretrained_checkpoint", "first").actor.load == "first"


def stale(stage="ray_grpo", **rl):
    return config_from_dict({"megatron_training": {"stage": stage}, "rl_config": rl})


@pytest.mark.parametrize(("splits", "staleness"), [(1, 0), (3, 2), ("2", 1)])
def test_partial_rollout_in_n_parts_is_a_staleness_of_one_less(splits, staleness):
    theirs = stale(partial_rollout_max_split=splits, guarantee_order="false")
    assert theirs == stale(max_staleness=staleness)
    assert theirs == stale(max_staleness=staleness, partial_rollout_max_split=splits)
    assert theirs.rl.importance_sampling_cap == (2 if staleness else None)
    assert config_from_dict(yaml.safe_load(theirs.to_yaml())) == theirs


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"partial_rollout_max_split": 0}, "max_split=0: should be a whole number"),
        ({"partial_rollout_max_split": True}, "max_split=true: should be a whole number"),
        ({"partial_rollout_max_split": 1, "max_staleness": 2}, "stands for max_staleness=0, but"),
        ({"partial_rollout_max_split": 3, "max_staleness": 0}, "stands for max_staleness=2, but"),
        ({"partial_rollout_max_split": 2, "guarantee_order": True}, "max_split=2, .*guarantee_order=false"),
        ({"max_staleness": 1, "guarantee_order": "true"}, "max_staleness=1, .*guarantee_order=false"),
    ],
)
def test_keys_that_conflict_with_partial_rollout_are_refused(settings, text):
    with pytest.raises(UserError, match=text):
        stale(**settings)


def test_dpo_names_partial_rollout_as_idle():
    assert "partial_rollout_max_split" in notices(stale("dpo", partial_rollout_max_split=2))[-1]


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ({}, "without async_engine"),
        ({"async_engine": True, "require_max_age_all_finished": False}, "=false lifts the bound"),
        ({"async_engine": True}, None),
    ],
)
def test_the_differences_of_partial_rollout_follow_its_mode(settings, bound):
    texts = [text for text, _ in differences(stale(partial_rollout_max_split=2, **settings))]
    assert any("The loss is corrected" in text for text in texts)
    assert [bound in text for text in texts if "too stale" in text] == [True] * bool(bound)


BLOCK = """
  qwen3_235b_a22b:
    use_mcore_models: True
    spec: [mindspeed_llm.tasks.models.spec.qwen3_spec, layer_spec]
    num_layers: 94
    hidden_size: 4096
    ffn_hidden_size: 8192
    num_attention_heads: 64
    num_query_groups: 4
    kv_channels: 128
    padded_vocab_size: 151936
    qk_layernorm: true
    num_experts: 128
    moe_ffn_hidden_size: 1536
    moe_token_dispatcher_type: alltoall_seq
"""
FILE = """
defaults:
  - model:
      - qwen3_235b_a22b
megatron_training:
  model: qwen3_235b_a22b
  stage: ray_grpo
  tokenizer_name_or_path: ./hf
  data_path: ./data
  dataset_additional_keys: ['labels',]
  split: 100,0,0
  global_batch_size: 32
  seq_length: 1024
  sequence_parallel: True
  no_shared_storage: true
  attention_dropout: 0.0
  hidden_dropout: 0.0
  {spellings}
actor_config:
  micro_batch_size: 1
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 16
  expert_model_parallel_size: 4
  noop_layers: 5,95
  num_layers: 96
  min-lr: 0
  lr: 1e-6
  load: ./ckpt
  save: ./ckpt
rl_config:
  use_remove_padding: true
  n_samples_per_prompt: 8
  mini_batch_size: 128
  max_prompt_length: 1024
  num_cpus_for_local_task: 1.0
  kl_ctrl_type: adaptive
  actor_resource:
    num_npus: 128
generate_config:
  max_model_len: 2048
  sampling_config:
    max_tokens: 2048
    top_p: 1
"""
BEFORE = "variable_seq_lengths: true; reset_position_ids: true; use_ascend_coc: True; coc_parallel_num: 2"
AFTER = "no_pad_to_seq_lengths: true; reset_attention_mask: true"
NAME = "grpo_qwen3_235b_a22b_A2"


def write_their_files(folder, spellings=AFTER):
    (folder / "model").mkdir()
    (folder / "model/qwen3_235b_a22b.yaml").write_text(BLOCK)
    (folder / f"{NAME}.yaml").write_text(FILE.format(spellings=spellings.replace("; ", "\n  ")))


@pytest.mark.parametrize("spellings", [BEFORE, AFTER])
def test_their_file_passes_and_wins_over_the_preset_of_its_name(tmp_path, capsys, spellings):
    write_their_files(tmp_path, spellings)
    assert main(["check", "--config-dir", str(tmp_path), "--config-name", NAME]) == 0
    output = capsys.readouterr().out
    for text in (
        f"Config: {tmp_path}",
        "32 prompts x 8",
        "caps the response to the longest prompt at 1025 tokens",
        "norm_epsilon is unset",  # so their block won too
        "As there: rl_config.token_level_loss=false",
        "As there: generate_config.sampling_config.temperature=0.2",
    ):
        assert text in output
    assert "hidden_dropout is unset" not in output


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["megatron_training.stage=ray_dapo", "rl_config.mini_batch_size=null"],
        ["megatron_training.stage=dpo", "rl_config.beta=0.3", "megatron_training.hidden_dropout=null"],
        ["rl_config.clip_higher_enable=true", "rl_config.use_kl_in_reward=true"],
        ["megatron_training.stage=ray_ppo", "rl_config.partial_rollout_max_split=2"],
    ],
)
def test_the_overrides_are_valid_and_remove_their_differences(tmp_path, settings):
    write_their_files(tmp_path)
    overrides = [fix for _, fix in differences(load_config(NAME, tmp_path, settings)) if fix]
    restored = load_config(NAME, tmp_path, [*settings, *overrides])
    validate(restored)
    assert len(overrides) > 2
    assert not [fix for _, fix in differences(restored) if fix]


@pytest.mark.parametrize("name", ["grpo_smollm2_135m_cpu", "grpo_qwen3_235b_a22b_A2", "dpo_qwen3_30b_a3b_A3"])
def test_only_a_file_with_keys_of_theirs_is_compared_with_mindspeed_rl(capsys, name):
    assert main(["check", "--config-name", name]) == 0
    assert "MindSpeed-RL" not in capsys.readouterr().out
    assert main(["check", "--config-name", name, "megatron_training.no_shared_storage=true"]) == 0
    assert "differ from MindSpeed-RL" in capsys.readouterr().out
