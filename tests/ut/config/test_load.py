import pickle
import textwrap

import pytest
from pydantic import ValidationError

from mindspeed_rl_port.config import files
from mindspeed_rl_port.config.load import config_from_dict, load_config
from mindspeed_rl_port.config.mindspeed import keys
from mindspeed_rl_port.config.pipeline import layers_per_chunk
from mindspeed_rl_port.config.rules.validate import notices, validate
from mindspeed_rl_port.config.user_code import Portable
from mindspeed_rl_port.errors import UserError

LEGACY = """
defaults:
  - model:
    - qwen25_32b
megatron_training:
  model: qwen25_32b
  stage: ray_ppo
  use_flash_attn: True
  tokenizer_type: PretrainedFromHF
  tokenizer_name_or_path: ./qwen
  data_path: ./data
  split: 100,0,0
  dataset_additional_keys: ['labels',]
  attention_dropout: 0.0
  variable_seq_lengths: true
  reset_position_ids: true
  reset_attention_mask: false
  global_batch_size: 64
  seq_length: 1024
  weight_decay: 0.5
  clip_grad: 2
actor_config:
  tensor_model_parallel_size: 4
  pipeline_model_parallel_size: 4
  num_layer_list: 16,17,16,15
  lr: 1e-6
  min-lr: 1e-7
  weight_decay: 0
  save: ./ckpt
critic_config:
  tensor_model_parallel_size: 8
  lr: 5e-6
  save: ./critic
rl_config:
  mini_batch_size: 128
  max_prompt_length: ${megatron_training.seq_length}
  use_wandb: false
  actor_resource:
    num_npus: 16
generate_config:
  infer_tensor_parallel_size: 2
  sampling_config:
    logprobs: 1
    max_tokens: 2048
"""


@pytest.fixture
def load(tmp_path):
    def load_text(text=LEGACY, *overrides, **options):
        (tmp_path / "mine.yaml").write_text(textwrap.dedent(text), encoding="utf-8")
        return load_config("mine", tmp_path, overrides, **options)

    return load_text


def test_a_file_as_mindspeed_rl_users_write_it(load, tmp_path):
    config = load()
    validate(config, require_inputs=True)
    actor, critic = config.actor, config.roles.get("critic")
    assert (config.algorithm, config.source) == ("ppo", str(tmp_path / "mine.yaml"))
    assert (
        actor.optimizer.lr,
        actor.optimizer.min_lr,
        actor.optimizer.weight_decay,
        actor.optimizer.clip_grad,
    ) == (1e-6, 1e-7, 0, 2)
    assert (actor.layout.num_layer_list, config.data.split) == ((16, 17, 16, 15), (100, 0, 0))
    assert (
        critic.optimizer.lr,
        critic.optimizer.min_lr,
        critic.optimizer.weight_decay,
        critic.block.num_layers,
    ) == (5e-6, 0, 0.5, 64)
    assert (critic.layout.num_ranks, critic.layout.data_parallel_size, critic.load) == (16, 2, "./qwen")
    assert (config.roles.get("ref"), config.roles.get("reward"), config.rl.adv_estimator) == (
        None,
        None,
        "gae",
    )
    assert (config.rl.mini_batch_size, config.max_prompt_tokens, config.max_sample_tokens) == (64, 1023, 3071)
    assert notices(config) == [
        "No effect in this run: critic_config.save, sampling_config.logprobs, use_flash_attn."
    ]


def test_an_override_beats_the_files_in_every_section_it_feeds(load):
    config = load(LEGACY, "megatron_training.lr=3e-4", "+megatron_training.min_lr=0")
    assert (
        config.actor.optimizer.lr,
        config.roles["critic"].optimizer.lr,
        config.actor.optimizer.min_lr,
    ) == (3e-4, 3e-4, 0)
    config = load(LEGACY, "critic_config.lr=1", "megatron_training.lr=2")
    assert (config.actor.optimizer.lr, config.roles["critic"].optimizer.lr) == (2, 1)
    assert load(LEGACY, "model.qwen25_32b.clip_grad=7").roles["critic"].optimizer.clip_grad == 7


def test_override_forms(load):
    config = load(
        LEGACY,
        "rl_config.verifier_function=[my/reward.py:score,acc]",
        "rl_config.actor_resource.num_gpus=32",
        "++generate_config.sampling_config.top-k=5",
        "generate_config.sampling_config={min_p: 0.1}",
        "megatron_training.map_keys.prompt=q",
        "megatron_training.map_keys.response=a",
        "megatron_training.seq_length=99",
        "megatron_training.save=2024_01",
        "megatron_training.model=qwen3_8b",
        "actor_config.noop_layers=5,95",
        "~actor_config.num_layer_list",
    )
    actor, sampling = config.actor, config.generate.sampling_config
    assert config.rl.verifier_function == ("my/reward.py:score", "acc")
    assert (config.rl.verifier_weight, config.rl.max_prompt_length) == ((1, 1), 99)
    assert (sampling.top_k, sampling.min_p, sampling.max_tokens) == (5, 0.1, 2048)
    assert (actor.layout.num_ranks, config.run.save, actor.block.hidden_size) == (32, "2024_01", 4096)
    assert (actor.layout.noop_layers, actor.layout.num_layer_list) == ((5, 95), None)
    assert config.data.map_keys == {"prompt": "q", "response": "a"}


@pytest.mark.parametrize("sentence", ["Answer: briefly", "You are #1", "No", "[INST] hi", '"A" or B'])
def test_a_sentence_in_an_override_stays_as_it_is(load, sentence):
    assert load(LEGACY, f"megatron_training.system_prompt={sentence}").data.system_prompt == sentence


def test_overrides_of_a_list_of_paths_and_of_one_template_variable(load):
    overrides = ("megatron_training.data_path=[2024_01, b]", "megatron_training.chat_template_kwargs.b=2")
    data = load("megatron_training: {chat_template_kwargs: {a: 1}}", *overrides).data
    assert (data.data_path, data.chat_template_kwargs) == (("2024_01", "b"), {"a": 1, "b": 2})


def test_a_users_folder_is_searched_before_the_presets(tmp_path, monkeypatch):
    shipped, mine = tmp_path / "shipped, it's", tmp_path / "my 配置"
    for folder, layers in ((shipped, 1), (mine, 2)):
        (folder / "model").mkdir(parents=True)
        (folder / "model/m.yaml").write_text(f"m: {{num_layers: {layers}}}")
        (folder / "both.yaml").write_text(f"megatron_training: {{seed: {layers}}}")
    (shipped / "preset.yaml").write_text("defaults: [{model: [m]}]\nmegatron_training: {model: m, seed: 5}")
    (mine / "child.yaml").write_text("defaults: [preset]\nmegatron_training: {seed: 6}")
    monkeypatch.setattr(files, "PRESETS", shipped)
    assert load_config("both.yaml", mine).run.seed == 2
    assert load_config(str(mine / "both.yaml")).run.seed == 2
    assert load_config("preset").actor.block.num_layers == 1
    preset, child = load_config("preset", mine), load_config("child", mine)
    assert (preset.actor.block.num_layers, preset.source) == (2, str(shipped / "preset.yaml"))
    assert (child.actor.block.num_layers, child.run.seed, child.run.save) == (2, 6, "runs/child")
    with pytest.raises(UserError, match="Did you mean preset"):
        load_config("prest", mine)


def test_byte_order_mark_and_crlf(load):
    assert load("\ufeff" + LEGACY.replace("\n", "\r\n")) == load()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rl_config.clip_ration=1", "Unknown key rl_config.clip_ration. Did you mean rl_config.clip_ratio?"),
        ("actor_config.epochs=2", "It belongs at rl_config.epochs"),
        ("generate_config.temperature=2", "generate_config.sampling_config.temperature"),
        ("rl_config.actor_resource=2", "rl_config.actor_resource.num_npus"),
        ("actor_config.num_ranks=2", "Unknown key actor_config.num_ranks"),
        ("rl_confg.epochs=2", "Did you mean rl_config?"),
        ("lr=2", "It belongs at megatron_training.lr"),
        ("rl_config.epochs", "write section.key=value"),
        ("rl_config.epochs=0", "rl_config.epochs=0: should be greater than or equal to 1"),
        ("rl_config.epochs=true", "rl_config.epochs=true: should be a number"),
        ("rl_config.log_rollouts=some", "should be 'all'"),
        ("rl_config.epochs=[1", "Cannot read override"),
        ("rl_config.epochs=${nowhere}", "nowhere"),
        ("critic_config.lr=.nan", "critic_config.lr=nan"),
        ("actor_config.num_layer_list=1,x", "actor_config.num_layer_list=1,x"),
        ("megatron_training.split=0,1", "train above 0"),
        ("megatron_training.stage=ray_foo", "use ray_grpo"),
        ("megatron_training.model=qwen3_8", "Did you mean qwen3_8b?"),
        ("actor_config.model=[qwen3_8b]", "the name of one model block"),
        ("critic_config.global_batch_size=3", "the whole run has one global_batch_size"),
        ("megatron_training.attention_dropout=0.1", "megatron_training.attention_dropout=0.1"),
        ("generate_config.backend=other", "generate_config.backend=other: should be 'auto'"),
        ("msprobe_config.msprobe=true", "msprobe is not supported"),
    ],
)
def test_a_bad_override_is_named(load, override, message):
    with pytest.raises(UserError) as error:
        load(LEGACY, override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "a: [",
        "- 1",
        "5",
        "rl_config: {epochs: 1, epochs: 2}",
        "rl_config:\n  epochs: ???",
        "defaults: [{model: [missing]}]",
        "defaults: [mine]",
        "defaults: 3",
        "rl_config: !!python/object/apply:os.getcwd []",
    ],
)
def test_a_broken_file_is_named(load, text):
    with pytest.raises(UserError, match=r"mine\.yaml"):
        load(text)


def test_every_key_has_one_meaning():
    for space in keys.KNOWN:
        tables = keys.FIELDS[space], keys.HINTS[space], keys.REFUSALS.get(space, ())
        assert sum(map(len, tables)) == len(keys.KNOWN[space])


@pytest.mark.parametrize("stage", ["ray_grpo", "dapo", "ray_ppo", "dpo", "sft"])
@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["rl_config.use_integrated_worker=false", "rl_config.use_kl_in_reward=true", "reward_config.load=rm"],
        ["megatron_training.ref_model=old", "megatron_training.hidden_dropout=0.1", "actor_config.save=1e5"],
        ["megatron_training.ref_model=./qwen", "ref_config.load=./qwen", "rl_config.policy_loss=gspo"],
    ],
)
def test_the_resolved_file_loads_to_an_equal_config(load, stage, overrides):
    config = load(LEGACY, f"megatron_training.stage={stage}", *overrides)
    assert load(config.to_yaml()) == config == pickle.loads(pickle.dumps(config))
    assert load(config.to_yaml(), "megatron_training.lr=0.5") != config


def test_a_function_that_was_given_in_python_is_written_by_its_name():
    config = config_from_dict({})
    rl = config.rl.model_copy(update={"policy_loss": Portable("<python>:loss")})
    assert "policy_loss: <python>:loss\n" in config.model_copy(update={"rl": rl}).to_yaml()


def test_the_reference_follows_the_actor_in_an_edited_resolved_file(load):
    resolved = config_from_dict({"actor_config": {"context_parallel_size": 4}}).to_yaml()
    ref = load(
        resolved, "actor_config.context_parallel_size=2", "rl_config.actor_resource.num_npus=2"
    ).roles.get("ref")
    assert (ref.layout.context_parallel_size, ref.layout.num_ranks) == (2, 2)


def test_the_script_beats_the_stage_and_says_so(load):
    config = load(algorithm="dapo")
    assert config.algorithm == "dapo"
    assert "stage is ray_ppo" in notices(config)[0]


@pytest.mark.parametrize(
    ("algorithm", "rl", "roles"),
    [
        ("grpo", {}, "actor ref reward"),
        ("grpo", {"init_kl_coef": 0}, "actor reward"),
        ("dapo", {}, "actor reward"),
        ("dapo", {"init_kl_coef": 0.1}, "actor ref reward"),
        ("ppo", {"init_kl_coef": 0.1}, "actor critic reward"),
        ("ppo", {"use_kl_in_reward": True}, "actor ref critic reward"),
        ("dpo", {"init_kl_coef": 0}, "actor ref"),
        ("sft", {}, "actor"),
    ],
)
def test_only_used_roles_exist(algorithm, rl, roles):
    config = config_from_dict({"rl_config": rl, "reward_config": {"load": "rm"}}, algorithm)
    assert list(config.roles) == roles.split()


def test_where_each_role_loads_from():
    sections = {"actor_config": {"load": "a", "seed": 3}, "reward_config": {"load": "rm"}}
    sections["rl_config"] = {"use_kl_in_reward": True}
    config = config_from_dict(sections, "ppo")
    assert [(role.load, role.tokenizer_name_or_path, config.run.seed) for role in config.roles.values()] == [
        *[("a", "a", 3)] * 3,
        ("rm", "rm", 3),
    ]
    sections["rl_config"]["integrated_mode_config"] = {"ref_model_load_path": "b"}
    assert config_from_dict(sections).roles["ref"].load == "b"
    assert config_from_dict({"megatron_training": {"ref_model": "c"}}).roles["ref"].load == "c"
    assert config_from_dict({"ref_config": {"load": "d"}}).roles["ref"].load == "d"


def test_ranks(monkeypatch):
    hybrid = {
        "context_parallel_size": 6,
        "context_parallel_algo": "hybrid_cp_algo",
        "ulysses_degree_in_cp": 2,
    }
    config = config_from_dict({"actor_config": hybrid}, "ppo")
    assert (
        config.actor.layout.num_ranks,
        config.actor.layout.ulysses_size,
        config.actor.layout.ring_size,
    ) == (6, 2, 3)
    assert config.roles["critic"].layout.data_parallel_size == 6
    apart = {"actor_config": hybrid, "rl_config": {"use_integrated_worker": False}}
    assert config_from_dict(apart, "ppo").roles["critic"].layout.num_ranks == 1
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "x")
    monkeypatch.setenv("WORLD_SIZE", "12")
    assert config_from_dict({"actor_config": hybrid}, "dpo").roles["ref"].layout.data_parallel_size == 2


def test_defaults_that_follow_other_keys():
    config = config_from_dict(
        {
            "megatron_training": {"bf16": False, "seed": 7, "hidden_dropout": 0.1, "sequence_parallel": True},
            "rl_config": {"policy_loss": "gspo", "filter_groups_enable": True, "verifier_function": "acc"},
            "generate_config": {"max_model_len": 600},
        }
    )
    rl = config.rl
    assert (config.generate.dtype, config.generate.sampling_config.seed) == ("float32", 7)
    assert (rl.token_level_loss, rl.share_prompt, config.actor.layout.sequence_parallel) == (
        False,
        False,
        False,
    )
    assert (rl.filter_groups_metric, rl.filter_groups_train_batch_size, rl.mini_batch_size) == ("acc", 32, 32)
    assert (rl.rollout_max_tokens, rl.clip_range, config.max_sample_tokens) == (128, (0.2, 0.2), 600)
    with pytest.raises(ValidationError):
        config.actor.optimizer.lr = 1


@pytest.mark.parametrize(
    ("algorithm", "micro", "rl", "update", "ref_forward"),
    [
        ("grpo", None, {}, (2048, None), (2048, None)),
        ("grpo", None, {"max_prompt_length": 9000}, (3128, None), (3128, None)),
        ("grpo", 4, {"ref_forward_micro_batch_size": 9}, (None, 4), (None, 9)),
        ("grpo", 4, {"use_dynamic_bsz": True, "ref_dynamic_max_batch_size": 9}, (2048, None), (2048, 9)),
        ("grpo", None, {"max_packing_token_size": 7, "ref_max_packing_token_size": 8}, (7, None), (8, None)),
        ("dpo", 4, {}, (None, 8), (None, 8)),
        ("dpo", None, {}, (6000, None), (6000, None)),
    ],
)
def test_batch_limits(algorithm, micro, rl, update, ref_forward):
    actor = {"micro_batch_size": micro, "seq_length": 3000}
    config = config_from_dict({"actor_config": actor, "rl_config": rl}, algorithm)
    assert (config.batch_limits("update"), config.batch_limits("ref_forward")) == (update, ref_forward)


@pytest.mark.parametrize(
    ("layout", "stages", "layers", "chunks"),
    [
        ({}, 1, 5, [5]),
        ({}, 4, 30, [8, 8, 7, 7]),
        ({}, 4, 2, [1, 1, 0, 0]),
        ({"num_layer_list": "0,3"}, 2, 3, [0, 3]),
        ({"noop_layers": "5,95"}, 16, 94, [5, *[6] * 14, 5]),
        ({"num_layer_list": [1, 3], "noop_layers": 3}, 2, 3, [1, 2]),
        ({"num_layers_per_virtual_pipeline_stage": 2, "noop_layers": "0,1,7"}, 2, 5, [0, 2, 2, 1]),
    ],
)
def test_layers_per_chunk(layout, stages, layers, chunks):
    role = config_from_dict({"actor_config": layout | {"pipeline_model_parallel_size": stages}}).actor
    assert layers_per_chunk(role, layers) == chunks


def test_overriding_the_shared_weights_leaves_other_roles_their_own(load):
    own = (
        "ref_config: {load: r}\ncritic_config: {load: c}\nreward_config: {load: m}\nactor_config: {load: a}\n"
    )
    text = own + "megatron_training: {stage: ray_ppo}\nrl_config: {use_kl_in_reward: true}\n"
    roles = load(text, "megatron_training.load=new").roles
    assert [role.load for role in roles.values()] == ["new", "r", "c", "m"]
    with pytest.raises(UserError, match="name different reference models"):
        load(text, "megatron_training.ref_model=other")


def test_overriding_the_shared_base_leaves_other_roles_their_own(load):
    others = ("ref", "critic", "reward", "teacher")
    text = "megatron_training: {stage: ray_ppo}\nrl_config: {use_kl_in_reward: true, init_kl_coef: 0.1}\n"
    for name in ("actor", *others):
        text += f"{name}_config: {{load: adapter_of_{name}, lora_base_model: {name}}}\n"
    roles = load(text, "megatron_training.lora_base_model=new").roles
    assert [role.lora_base_model for role in roles.values()] == ["new", *others]
