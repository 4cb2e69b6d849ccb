"""Keys that we do not have, as users of TRL and verl write them, and choices in another letter case."""

import dataclasses
import re

import pytest
import trl
import yaml

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.from_python import WrittenConfig
from mindspeed_rl_port.config.load import config_from_dict, load_config
from mindspeed_rl_port.config.mindspeed.keys import FIELDS, key_space
from mindspeed_rl_port.config.other_trainers import OUR_KEYS
from mindspeed_rl_port.config.preprocess import load_job
from mindspeed_rl_port.config.rules.validate import notices, validate
from mindspeed_rl_port.config.schema.section import nest
from mindspeed_rl_port.config.unknown_keys import advice
from mindspeed_rl_port.errors import UserError

PRESET = "grpo_smollm2_135m_cpu"
THEIRS = {
    "max_steps": "megatron_training.train_iters",
    "megatron_training.max_steps": "megatron_training.train_iters",
    "rl_config.num_generations": "rl_config.n_samples_per_prompt",
    "learning_rate": "actor_config.lr",
    "critic_config.learning_rate": "critic_config.lr",
    "output_dir": "megatron_training.save",
    "actor_config.warmup_steps": "actor_config.lr_warmup_fraction, set to the steps / train_iters",
    "gradient_checkpointing": "megatron_training.recompute_granularity",
    "beta": "rl_config.init_kl_coef",
    "temperature": "generate_config.sampling_config.temperature",
    "generate_config.seed": "generate_config.sampling_config.seed",
    "model": "megatron_training.load",
    "model.path": "megatron_training.load",
    "actor_rollout_ref.model.path": "megatron_training.load",
    "critic.model.path": "critic_config.load",
    "critic.optim.lr": "critic_config.lr",
    "actor_rollout_ref.rollout.n": "rl_config.n_samples_per_prompt",
    "actor_rollout_ref.rollout.val_kwargs.n": "rl_config.eval_samples",
    "actor_rollout_ref.rollout.tensor_model_parallel_size": "generate_config.infer_tensor_parallel_size",
    "actor_rollout_ref.ref.megatron.tensor_model_parallel_size": "ref_config.tensor_model_parallel_size",
    "actor_rollout_ref.actor.policy_loss.loss_mode": "rl_config.policy_loss",
    "algorithm.kl_ctrl.kl_coef": "rl_config.init_kl_coef",
    "data.train_files": "megatron_training.data_path",
    "data.max_response_length": "generate_config.sampling_config.max_tokens",
    "actor_rollout_ref.rollout.multi_turn.enable": "rl_config.multi_turn_enable",
    "actor_rollout_ref.rollout.multi_turn.format": "rl_config.tool_parser_format",
    "actor_rollout_ref.rollout.multi_turn.max_assistant_turns": "rl_config.max_tool_calls, which counts",
    "actor_rollout_ref.rollout.multi_turn.max_parallel_calls": "rl_config.max_parallel_calls",
    "actor_rollout_ref.rollout.multi_turn.function_tool_path": "rl_config.tool_config_path, with",
    "actor_rollout_ref.rollout.multi_turn.tool_response_truncate_side": "the part that is kept",
    "actor_rollout_ref.rollout.agent.num_workers": "rl_config.episode_concurrency",
    "actor_rollout_ref.rollout.agent.default_agent_loop": "rl_config.agent, which names a function",
    "actor_rollout_ref.rollout.mode": "side by side",
    "trainer.total_epochs": "megatron_training.train_iters",
    "megatron_training.lora_rank": "megatron_training.lora_r, with lora_target_modules",
    "actor_rollout_ref.model.lora.rank": "megatron_training.lora_r,",
    "actor_rollout_ref.model.lora.target_modules": "megatron_training.lora_target_modules",
    "actor_rollout_ref.model.lora_adapter_path": "megatron_training.load",
    "critic.model.lora_rank": "critic_config.lora_r,",
    "lora_r": "megatron_training.lora_r.",
    "use_peft": "megatron_training.lora_target_modules",
    "peft_config.lora_dropout": "with no dropout",
    "use_dora": "LoRA is plain",
    "async_training.staleness_threshold": "rl_config.max_staleness, which counts",
    "async_training.trigger_parameter_sync_step": "after every iteration",
    "trainer.v1.sampler.max_off_policy_threshold": "rl_config.max_staleness",
    "rollout.n_gpus_per_node": "rl_config.rollout_resource.num_npus",
    "vllm_server_base_url": "rl_config.rollout_resource.num_npus",
    "max_staleness": "rl_config.max_staleness",
    "algorithm.rollout_correction.rollout_is": "rl_config.importance_sampling_cap",
    "algorithm.rollout_correction.rollout_rs_threshold": "rl_config.importance_sampling_range",
    "algorithm.rollout_correction.loss_type": "the trainer's own log-probs",
    "megatron_training.teacher_model_name_or_path": "teacher_config.load",
    "distillation.teacher_models.teacher_model.model_path": "teacher_config.load",
    "distillation.teacher_models.teacher_model.inference.dtype": "teacher_config gives",
    "distillation.nnodes": "rl_config.teacher_resource.num_npus",
    "distillation.distillation_loss.distillation_loss_coef": "Use rl_config.distill_coef",
    "distillation.distillation_loss.loss_mode": "reverse KL",
}


def refusal(*arguments, **options):
    with pytest.raises(UserError) as error:
        load_config(*arguments, **options)
    return str(error.value)


@pytest.mark.parametrize("name", THEIRS)
def test_their_name_points_to_our_key_however_it_is_written(tmp_path, name):
    messages = [refusal(PRESET, overrides=[f"{name}=a/b"])]
    for sections in (nest({tuple(name.split(".")): "a/b"}), {name: "a/b"}):
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(sections))
        messages.append(refusal("mine", tmp_path))
    assert all(f"Unknown key {name}. " in text and THEIRS[name] in text for text in messages), messages


def test_a_whole_launch_line_is_explained_at_once():
    lines = refusal(PRESET, overrides=[f"{name}=1" for name in THEIRS]).splitlines()
    assert all(ours in line for ours, line in zip(THEIRS.values(), lines, strict=True))


def test_keys_with_no_counterpart_share_a_line():
    with pytest.raises(UserError) as error:
        config_from_dict({"trainer": {"balance_batch": True, "test_freq": 5, "esi_redundant_time": 0}})
    explained, rest = str(error.value).splitlines()
    assert explained == "Unknown key trainer.test_freq. Use megatron_training.eval_interval."
    assert rest.startswith("Unknown key trainer.balance_batch, trainer.esi_redundant_time. docs/")


def test_objects_under_trls_names_in_a_python_mapping_are_explained(tmp_path):
    sections = {"reward_funcs": [len], "train_dataset": [{"prompt": "a"}], "peft_config": object()}
    with pytest.raises(UserError, match=r"(?s)verifier_function.*data_path.*lora_target_modules"):
        WrittenConfig(sections, tmp_path)


def test_a_flag_of_trl_points_to_our_key(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--config-name", PRESET, "--learning_rate", "1e-6", "--max_steps=3"])
    assert re.search(r"actor_config\.lr.\n--max_steps: .*train_iters", capsys.readouterr().err)


@pytest.mark.parametrize("value", ["Qwen/Qwen3-8B", "/models/qwen", "SmolLM2"])
def test_weights_in_the_key_of_the_model_block_are_sent_to_load(value):
    assert "megatron_training.load" in refusal(PRESET, overrides=[f"megatron_training.model={value}"])


def test_every_key_that_we_point_to_has_an_effect():
    for place, _ in OUR_KEYS.values():
        section, _, key = place.partition(".")
        assert any(f"{known}.".startswith(f"{key}.") for known in FIELDS[key_space(section)]), place


def test_no_setting_of_trl_is_taken_for_a_slip_of_the_hand():
    kinds = (trl.GRPOConfig, trl.DPOConfig, trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments)
    names = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    places = [f"{section}{name}" for name in names for section in ("", "rl_config.", "actor_config.")]
    assert not [place for place in places if "Did you mean" in (advice(place) or "")]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("actor_config.gloabl_batch_size", "actor_config.global_batch_size"),
        ("rl_config.samples_per_prompt", "rl_config.n_samples_per_prompt"),
        ("generate_config.temprature", "generate_config.sampling_config.temperature"),
        ("actor_config.q_lora_rnk", "actor_config.q_lora_rank"),
        ("actor_config.LR", "actor_config.lr"),
        ("RL_config", "rl_config"),
        ("actor_config.max_lr", None),
        ("rl_config.max_iterations", None),
    ],
)
def test_only_a_slip_of_the_hand_gets_a_guess(written, meant):
    text = advice(written)
    assert meant in text if meant else text is None


def test_keys_that_mean_something_else_in_trl_are_explained():
    config = load_config(PRESET, overrides=["rl_config.beta=0.04", "megatron_training.lora_r=8"])
    assert re.search(r"LoRA is off without lora_target_modules.*init_kl_coef", " ".join(notices(config)))


def test_every_choice_may_be_in_any_letter_case():
    choices = {
        "megatron_training.stage": "ray_dapo",
        "megatron_training.prompt_type": "qwen_r1",
        "megatron_training.device": "cpu",
        "megatron_training.resume": "never",
        "megatron_training.optimizer": "adamw",
        "megatron_training.normalization": "RMSNorm",
        "megatron_training.tokenizer_type": "PretrainedFromHF",
        "actor_config.lr_decay_style": "constant",
        "actor_config.recompute_granularity": "selective",
        "actor_config.moe_router_load_balancing_type": "seq_aux_loss",
        "rl_config.adv_estimator": "rloo",
        "rl_config.policy_loss": "gspo",
        "rl_config.verifier_function": "[acc, format]",
        "rl_config.log_rollouts": "all",
        "generate_config.dtype": "bf16",
        "profiler_config.integrated.profile": "true",
        "profiler_config.integrated.stage": "actor_update",
    }
    usual, shouted = (
        load_config(PRESET, overrides=[f"{key}={spell(value)}" for key, value in choices.items()])
        for spell in (str, str.upper)
    )
    validate(shouted)
    assert shouted == usual
    job, _ = load_job("orca_rlhf", None, ["handler_name=alpacastylepairwisehandler"])
    assert job.handler_name == "AlpacaStylePairwiseHandler"


def test_other_text_keeps_its_letter_case():
    config = load_config(PRESET, overrides=["rl_config.verifier_function=My.py:Acc", "actor_config.save=CPU"])
    assert (config.rl.verifier_function, config.run.save) == (("My.py:Acc",), "CPU")
    own = ["megatron_training.prompt_type=Qwen", "actor_config.prompt_type_path=mine.json"]
    assert load_config(PRESET, overrides=own).data.prompt_type == "Qwen"
