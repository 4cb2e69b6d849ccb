"""Rules about sampling, rewards, advantages and losses."""

from difflib import get_close_matches
from typing import Any

from mindspeed_rl_port.config.rules.violation import Violation, Violations, either
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.rl import ADVANTAGE_ESTIMATORS, POLICY_LOSSES, VERIFIER_NAMES
from mindspeed_rl_port.config.user_code import GIVEN, GONE, given_functions

MAX_TOKENS = "generate_config.sampling_config.max_tokens"


def _keys(config: Config, *names: str) -> dict[str, Any]:
    return {f"rl_config.{name}": getattr(config.rl, name) for name in names}


def function_names(config: Config) -> Violations:
    rl = config.rl
    named = [
        ("policy_loss", rl.policy_loss, POLICY_LOSSES),
        ("adv_estimator", rl.adv_estimator, ADVANTAGE_ESTIMATORS),
        *(("verifier_function", name, VERIFIER_NAMES) for name in rl.verifier_function if rl.rule_reward),
    ]
    for key, name, built_in in named:
        if name not in built_in and ":" not in name:
            options = get_close_matches(name, built_in, n=1) or built_in
            fix = f"use {either(options)}, or name your own as path/to/file.py:name or module:name"
            yield Violation(_keys(config, key), f"{name} is not built in", fix)
        elif name.startswith(GIVEN) and name not in given_functions:
            fix = "run that script again, or put the function in a file and name it as path/to/file.py:name"
            yield Violation(_keys(config, key), f"{name} {GONE}", fix)


def rows_at_hand(config: Config) -> Violations:
    for key in ("data_path", "valid_data_path"):
        if str(path := getattr(config.data, key)).startswith(GIVEN):
            fix = f"run that script again, or set megatron_training.{key} to a file of those rows"
            yield Violation({f"megatron_training.{key}": path}, f"This list or data set {GONE}", fix)


def gae_goes_with_ppo(config: Config) -> Violations:
    keys = {"stage": config.algorithm} | _keys(config, "adv_estimator")
    if config.algorithm == "ppo" and config.rl.adv_estimator != "gae":
        yield Violation(keys, "Only GAE uses PPO's critic", "set rl_config.adv_estimator=gae, or run GRPO")
    if config.algorithm != "ppo" and config.rl.adv_estimator == "gae":
        yield Violation(keys, "GAE needs a critic", "set rl_config.adv_estimator=group_norm, or run PPO")


def group_size(config: Config) -> Violations:
    rl = config.rl
    by_group = rl.adv_estimator in ADVANTAGE_ESTIMATORS and rl.adv_estimator != "gae"
    if config.trains and by_group and rl.n_samples_per_prompt < 2:
        yield Violation(
            _keys(config, "n_samples_per_prompt", "adv_estimator"),
            "A sample is scored against the others of its prompt, so one alone teaches nothing",
            "set rl_config.n_samples_per_prompt to 2 or more; 8 is usual",
        )


def dr_grpo_denominator(config: Config) -> Violations:
    if config.rl.adv_estimator == "dr_grpo" and not config.rl.token_level_loss:
        yield Violation(
            _keys(config, "adv_estimator", "token_level_loss"),
            "Dr. GRPO divides by samples x max_tokens, never by a sequence's own length",
            "set rl_config.token_level_loss=true",
        )


def clip_higher_order(config: Config) -> Violations:
    low, high = config.rl.clip_range
    if low > high:
        yield Violation(
            _keys(config, "clip_higher_enable", "clip_ratio_low", "clip_ratio_high"),
            "Clip-higher widens the upper bound, but here it is the narrower one",
            f"set rl_config.clip_ratio_high to {low} or more",
        )


def dual_clip_loss(config: Config) -> Violations:
    if config.rl.clip_ratio_dual and config.rl.policy_loss not in ("ppo", "gspo"):
        problem = "Only the ppo and gspo losses have a dual clip"
        fix = "set rl_config.clip_ratio_dual=null"
        yield Violation(_keys(config, "clip_ratio_dual", "policy_loss"), problem, fix)


def training_temperature(config: Config) -> Violations:
    if config.generate.sampling_config.temperature == 0:
        key = "generate_config.sampling_config.temperature"
        problem = "Greedy samples have no log-probability to train on"
        yield Violation({key: 0}, problem, f"set {key}=1.0; evaluation is greedy anyway")


def room_for_a_response(config: Config) -> Violations:
    limit = config.generate.max_model_len
    if limit is not None and limit <= config.max_prompt_tokens:
        whole = config.max_prompt_tokens + config.generate.sampling_config.max_tokens
        yield Violation(
            {"generate_config.max_model_len": limit, "megatron_training.seq_length": config.data.seq_length}
            | _keys(config, "max_prompt_length"),
            f"A prompt of {config.max_prompt_tokens} tokens would leave no room for a response",
            f"set generate_config.max_model_len={whole}, or lower rl_config.max_prompt_length",
        )


def reward_source(config: Config) -> Violations:
    if not config.rl.rule_reward and "reward" not in config.roles:
        fix = "set rl_config.rule_reward=true, or name a reward model in reward_config.load"
        yield Violation(_keys(config, "rule_reward"), "Nothing would score the samples", fix)
    if "reward" in config.roles and not config.roles["reward"].load:
        fix = "set reward_config.load to a sequence-classification model, or remove reward_config"
        yield Violation({"reward_config.load": None}, "The reward model has no weights", fix)


def verifier_weights(config: Config) -> Violations:
    rl = config.rl
    if rl.rule_reward and len(rl.verifier_weight) != len(rl.verifier_function):
        yield Violation(
            _keys(config, "verifier_function", "verifier_weight"),
            "Each verifier needs one weight",
            f"give {len(rl.verifier_function)}, or set rl_config.verifier_weight=null to weigh each by 1",
        )


def filter_metric(config: Config) -> Violations:
    rl = config.rl
    if rl.filter_groups_enable and not rl.rule_reward:
        fix = "set rl_config.rule_reward=true, or rl_config.filter_groups_enable=false"
        yield Violation(
            _keys(config, "filter_groups_enable", "rule_reward"), "Filtering reads a verifier", fix
        )
    elif rl.filter_groups_enable and rl.filter_groups_metric not in rl.verifier_function:
        yield Violation(
            _keys(config, "filter_groups_metric", "verifier_function"),
            "Groups are filtered by the score of one of the run's verifiers",
            f"set rl_config.filter_groups_metric to {either(rl.verifier_function)}",
        )


def overlong_buffer(config: Config) -> Violations:
    rl, max_tokens = config.rl, config.generate.sampling_config.max_tokens
    if not rl.overlong_buffer_enable:
        return
    if not 0 < rl.overlong_buffer < max_tokens:
        yield Violation(
            _keys(config, "overlong_buffer_enable", "overlong_buffer") | {MAX_TOKENS: max_tokens},
            "The buffer must be above 0 and shorter than the longest response",
            f"set rl_config.overlong_buffer={max(max_tokens // 4, 1)}",
        )
    if rl.rollout_max_tokens != max_tokens:
        yield Violation(
            _keys(config, "rollout_max_tokens") | {MAX_TOKENS: max_tokens},
            "The length penalty must reach its full size where responses are cut",
            f"set rl_config.rollout_max_tokens={max_tokens}, or remove it",
        )


def label_smoothing(config: Config) -> Violations:
    run = config.run
    if config.algorithm == "dpo" and run.dpo_label_smoothing and run.dpo_loss_type != "sigmoid":
        yield Violation(
            {
                f"megatron_training.{key}": getattr(run, key)
                for key in ("dpo_label_smoothing", "dpo_loss_type")
            },
            "Only the sigmoid loss has label smoothing",
            "set megatron_training.dpo_label_smoothing=0",
        )


def inputs_named(config: Config) -> Violations:
    if not config.actor.load:
        fix = "set megatron_training.load to a Hugging Face folder or hub id"
        yield Violation({"megatron_training.load": None}, "There is no model to start from", fix)
    if config.trains and not config.data.data_path:
        fix = "set megatron_training.data_path to a file, a folder or a hub id"
        yield Violation({"megatron_training.data_path": None}, "There is no data to train on", fix)


ON_POLICY_RULES = (
    function_names,
    rows_at_hand,
    gae_goes_with_ppo,
    group_size,
    dr_grpo_denominator,
    clip_higher_order,
    dual_clip_loss,
    training_temperature,
    room_for_a_response,
    reward_source,
    verifier_weights,
    filter_metric,
    overlong_buffer,
)
OFFLINE_RULES = (label_smoothing, rows_at_hand)
