"""LoRA's keys: which layers they adapt, which roles get them, and what is refused."""

import pytest
import yaml

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.rules.validate import notices, validate
from mindspeed_rl_port.config.schema.role import LoraConfig
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import adapter_shapes, repeated_factors
from mindspeed_rl_port.models.architecture import read_architecture, tensor_shapes
from tests.support.tiny import FAMILIES, tiny_fields

LORA = {"load": "model", "lora_target_modules": "all-linear"}


def build(shared=LORA, algorithm="grpo", rl=(), **sections):
    rl = {"n_samples_per_prompt": 4, **dict(rl)}
    return config_from_dict({"megatron_training": shared, "rl_config": rl, **sections}, algorithm)


@pytest.mark.parametrize("family", FAMILIES)
def test_all_linear_is_every_projection_of_the_transformers_model(family):
    config = read_architecture(tiny_fields(family), "config.json")
    expected = {}
    for name, size in tensor_shapes(config, value_head=False).items():
        if "_proj" in name and name.endswith(".weight"):
            module = name.removesuffix("weight")
            expected |= {f"{module}lora_A.weight": (5, size[1]), f"{module}lora_B.weight": (size[0], 5)}
    shape = shape_of(config.to_dict())
    assert adapter_shapes(shape, ["all-linear"], 5) == expected
    assert not repeated_factors(shape, ["all-linear"])


@pytest.mark.parametrize(
    ("family", "targets", "text"),
    [
        ("qwen2", "qproj", "no layer called qproj .* PEFT's names .*q_proj.* Megatron's .*linear_qkv"),
        ("qwen2", "q_proj,lm_head,embed_tokens", "no layer called embed_tokens or lm_head"),
        ("qwen2", "kv_b_proj", "This qwen2 model has no layer called kv_b_proj"),
        ("qwen3_moe", "gate", "no layer called gate that"),
        ("qwen3_moe", "mlp.up_proj", "no layer called mlp.up_proj"),
        ("deepseek_v3", "linear_qkv", "no layer called linear_qkv .*linear_kv_up_proj"),
        ("deepseek_v3", "q_proj", "no layer called q_proj .*q_a_proj"),
        ("qwen2", "linear_qkv,v_proj", "linear_qkv gives a fused layer one A, and v_proj"),
        ("qwen2", "linear_fc1,all-linear", "linear_fc1 gives a fused layer one A, and all-linear"),
    ],
)
def test_a_target_that_does_not_apply_is_named(family, targets, text):
    with pytest.raises(UserError, match=f"(?s)1 problem.*{text}"):
        validate(build(LORA | {"lora_target_modules": targets}), {"actor": tiny_fields(family)})


def test_only_trained_roles_get_adapters_and_a_critic_may_decline():
    sections = {"rl": {"use_kl_in_reward": True}, "reward_config": {"load": "judge"}}
    roles = build(algorithm="ppo", **sections).roles
    assert {name: role.has_adapters for name, role in roles.items()} == {
        "actor": True,
        "ref": False,
        "critic": True,
        "reward": False,
    }
    config = build(algorithm="ppo", critic_config={"lora_target_modules": []})
    assert config.actor.has_adapters and not config.roles["critic"].has_adapters


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, True),
        ({"algorithm": "dpo"}, True),
        ({"rl": {"use_integrated_worker": False, "actor_resource": {"num_npus": 2}}}, True),
        ({"shared": LORA | {"ref_model": "model"}}, True),
        ({"rl": {"share_backbone": True}, "ref_config": {"micro_batch_size": 1}}, True),
        ({"rl": {"share_backbone": False}}, False),
        ({"shared": LORA | {"ref_model": "other"}}, False),
        ({"ref_config": {"micro_batch_size": 1}}, False),
        ({"rl": {"use_integrated_worker": False, "reference_resource": {"num_npus": 2}}}, False),
        ({"shared": {"load": "model"}}, False),
    ],
)
def test_the_reference_is_the_actor_unless_it_is_set_apart(settings, shares):
    config = build(**settings)
    validate(config)
    assert config.reference_is_actor == shares
    assert not shares or config.roles["ref"].layout == config.actor.layout
    assert config_from_dict(yaml.safe_load(config.to_yaml())) == config


@pytest.mark.parametrize(
    ("shared", "text"),
    [
        ({"load": "model"}, "only if LoRA leaves them frozen"),
        (LORA | {"ref_model": "other"}, "another model"),
    ],
)
def test_a_backbone_that_cannot_be_shared_is_refused(shared, text):
    with pytest.raises(UserError, match=text):
        validate(build(shared, rl={"share_backbone": True}))


@pytest.mark.parametrize(
    ("shared", "actor", "expected"),
    [
        ({}, {"load": "adapter", "lora_base_model": "base"}, ["base", "base", "base", ""]),
        ({"load": "adapter", "lora_base_model": "base"}, {}, ["base", "base", "base", ""]),
        ({"lora_base_model": "base"}, {"load": "adapter"}, ["base", "base", "base", ""]),
        ({"load": "judge", "lora_base_model": "base"}, {"load": "adapter"}, ["", "", "", "base"]),
    ],
)
def test_a_named_base_goes_to_each_role_that_loads_its_adapter(shared, actor, expected):
    sections = {"ref_config": {"micro_batch_size": 1}, "reward_config": {"load": "judge"}}
    config = build(shared, "ppo", {"use_kl_in_reward": True}, actor_config=actor, **sections)
    assert [config.roles[name].lora_base_model for name in ("actor", "ref", "critic", "reward")] == expected
    assert config_from_dict(yaml.safe_load(config.to_yaml())) == config


@pytest.mark.parametrize("keys", [{"lora_r": 64}, {"lora_r": 0, "lora_alpha": 0}])
def test_a_rank_without_targets_changes_nothing_and_says_so(keys):
    config = build({"load": "model", **keys})
    assert config.actor.lora == LoraConfig()
    assert "LoRA is off without lora_target_modules" in notices(config)[0]
    assert "lora_r:" not in config.to_yaml() and "share_backbone" not in config.to_yaml()


def test_a_rank_for_a_critic_without_targets_is_named():
    sections = {"actor_config": LORA, "critic_config": {"lora_r": 32}}
    assert notices(build({}, "ppo", **sections)) == ["No effect in this run: critic_config.lora_r."]


def test_devices_for_a_reference_that_is_the_actor_are_named():
    rl = {"share_backbone": True, "use_integrated_worker": False, "reference_resource": {"num_npus": 2}}
    assert notices(build(rl=rl)) == ["No effect in this run: reference_resource.num_npus."]


def test_with_targets_a_rank_of_zero_is_refused():
    with pytest.raises(UserError, match="lora_r=0: should be greater than or equal to 1"):
        build(LORA | {"lora_r": 0})
