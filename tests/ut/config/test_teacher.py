"""What a config with a teacher means, and the teachers that are refused before a worker starts."""

import json
import shutil

import pytest
import yaml
from transformers import AutoTokenizer

from mindspeed_rl_port.config.criterion import criterion_of
from mindspeed_rl_port.config.load import config_from_dict, load_config
from mindspeed_rl_port.config.mindspeed.model_blocks import has_block
from mindspeed_rl_port.config.rules.validate import notices, validate
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.run.setup import describe_roles, load_tokenizer, open_sources
from tests.support.adapters import save_with_peft
from tests.support.tiny import make_config, model_folder

PENALTY = {"overlong_buffer_enable": True, "overlong_buffer": 4}


def build(algorithm="grpo", shared=(), teacher=(("load", "large"),), **rl):
    sections = {"megatron_training": {"load": "small", **dict(shared)}, "teacher_config": dict(teacher)}
    return config_from_dict(sections | {"rl_config": rl}, algorithm)


def test_a_teacher_alone_needs_no_reward_no_group_and_no_reference():
    validate(config := build(rule_reward=False))
    assert list(config.roles) == ["actor", "teacher"] and config.rl.distill_coef == 1 and not notices(config)
    assert config_from_dict(yaml.safe_load(config.to_yaml())) == config


def test_it_inherits_a_layout_but_not_what_describes_the_actor():
    shared = {"model": "qwen25_7b", "tensor_model_parallel_size": 2, "tokenizer_name_or_path": "words"}
    teacher = build(shared=shared | {"lora_target_modules": ["q_proj"]}).roles["teacher"]
    assert teacher.layout.tensor_model_parallel_size == 2 and teacher.tokenizer_name_or_path == "large"
    assert not has_block(teacher) and not teacher.has_adapters


@pytest.mark.parametrize(("own", "layers"), [({"model": "qwen25_32b"}, 64), ({"rotary_base": 5}, None)])
@pytest.mark.parametrize(
    ("shared", "overrides", "actors_layers"),
    [
        ({}, [], 28),
        ({"num_layers": 4}, [], 4),
        ({}, ["megatron_training.model=qwen3_8b"], 36),
        ({}, ["megatron_training.num_layers=4", "megatron_training.rotary_base=7"], 4),
        ({}, ["model.qwen25_7b.num_layers=4"], 4),
    ],
)
def test_its_model_block_is_its_own(tmp_path, own, layers, shared, overrides, actors_layers):
    sections = {
        "megatron_training": {"load": "small", "model": "qwen25_7b", **shared},
        "teacher_config": {"load": "large", **own},
    }
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(sections))
    actor, teacher = load_config("mine", tmp_path, overrides).roles.values()
    assert (actor.block.num_layers, teacher.block.num_layers) == (actors_layers, layers)
    assert teacher.block.rotary_base == own.get("rotary_base", 1e6)


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({"teacher": {"tensor_model_parallel_size": 1}}, "teacher-weights"),
        ({"algorithm": "ppo", "rule_reward": False}, "reward-source"),
        ({"distill_coef": 0, "rule_reward": False, "n_samples_per_prompt": 2}, "reward-source"),
        ({"distill_coef": 0}, "group-size"),
        ({"init_kl_coef": 0.1, "use_kl_in_reward": True}, "kl-needs-a-baseline"),
        (
            {
                "teacher": {},
                "n_samples_per_prompt": 2,
                "shared": {"metric_for_best_checkpoint": "reverse_kl"},
            },
            "best-metric",
        ),
    ],
)
def test_refusals(settings, rule):
    with pytest.raises(UserError, match=rf"\[{rule}\]"):
        validate(build(**settings))


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "rewards are only logged"),
        ({"rule_reward": False, "environment": "game.py:Game"}, "rewards are only logged"),
        ({"rule_reward": False, "n_samples_per_prompt": 2, **PENALTY}, "The length penalty is a reward too"),
        ({"rule_reward": False, **PENALTY}, "No effect in this run: overlong_buffer_enable."),
        ({"teacher": {}, "teacher_resource": {"num_npus": 2}}, "this run: teacher_resource.num_npus."),
        (
            {"rule_reward": False, "teacher": {"load": "large", "lora_target_modules": "q_proj"}},
            "No effect in this run: teacher_config.lora_target_modules.",
        ),
        (
            {"algorithm": "dapo", "n_samples_per_prompt": 4, "filter_groups_enable": True},
            "no group is filtered",
        ),
        ({"teacher": {}, "distill_coef": 0.5}, "No effect in this run: distill_coef."),
        ({"algorithm": "sft"}, "No effect in this run: teacher_config."),
    ],
)
def test_notices(settings, text):
    (notice,) = notices(build(**settings))
    assert text in notice


def test_rewards_train_one_sample_under_the_users_own_estimator():
    assert not notices(build(adv_estimator="mine.py:advantages"))


def test_the_reverse_kl_chooses_the_best_checkpoint_if_nothing_scores_or_if_it_is_named():
    metrics = {"eval/score": 0.75, "eval/reverse_kl": 0.25}
    assert criterion_of(build()).score(metrics) == 0.75
    assert criterion_of(build()).score({"eval/reverse_kl": 0.25}) == -0.25
    assert (
        criterion_of(build(shared={"metric_for_best_checkpoint": "eval/reverse_kl"})).score(metrics) == -0.25
    )


def swap_two_ids(folder):
    fields = json.loads((folder / "tokenizer.json").read_text())
    ids = fields["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(fields))


def add_a_token(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)


def remove_the_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


def remove_the_weights(folder):
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("change", "rows", "text"),
    [
        (swap_two_ids, 101, "2 token.s. differ. The first is 'a', which is id 68 in the actor's and id 69"),
        (add_a_token, 101, "'<think>', which is missing in the actor's.*give the actor the teacher's"),
        (remove_the_tokenizer, 101, "must be compared with the actor's"),
        (remove_the_weights, 101, "has no model.safetensors"),
        (str, 99, "has 99 embeddings, but token ids go up to 99"),
    ],
)
def test_a_teacher_that_cannot_read_the_actors_ids_is_refused_by_name(tmp_path, change, rows, text):
    change(folder := shutil.copytree(model_folder("llama", vocab_size=rows), tmp_path / "teacher"))
    config = make_config(model_folder(), sections={"teacher_config": {"load": str(folder)}})
    with pytest.raises(UserError, match=rf"teacher_config.load \({folder}\).*{text}"):
        open_sources(config, describe_roles(config, print), load_tokenizer(config))


def test_a_teacher_that_is_an_adapter_has_the_tokenizer_that_it_was_trained_with(tmp_path):
    save_with_peft(model_folder(), tmp_path)
    config = make_config(model_folder(), sections={"teacher_config": {"load": str(tmp_path)}})
    assert open_sources(config, describe_roles(config, print), load_tokenizer(config))["teacher"].loaded
    AutoTokenizer.from_pretrained(model_folder()).save_pretrained(tmp_path)
    swap_two_ids(tmp_path)
    with pytest.raises(UserError, match="another vocabulary than the actor"):
        open_sources(config, describe_roles(config, print), load_tokenizer(config))
