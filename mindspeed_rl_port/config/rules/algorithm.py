"""Rules about sampling, rewards, advantages and losses."""

from difflib import get_close_matches

from mindspeed_rl_port.config.rules.base import Keys, Violation, Violations, either, rules_in
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.rl import ADVANTAGE_ESTIMATORS, POLICY_LOSSES, VERIFIER_NAMES
from mindspeed_rl_port.config.user_code import GIVEN, GONE, given_functions


def function_names(config: Config) -> Violations:
    rl = config.rl
    named = [
        ("policy_loss", rl.policy_loss, POLICY_LOSSES),
        ("adv_estimator", rl.adv_estimator, ADVANTAGE_ESTIMATORS),
        *(("verifier_function", name, VERIFIER_NAMES) for name in rl.verifier_function if rl.rule_reward),
        *((key, name, ()) for key, name in rl.agent_functions),
    ]
    for key, name, built_in in named:
        if name not in built_in and ":" not in name:
            options = get_close_matches(name, built_in, n=1) or built_in
            fix = "name your own as path/to/file.py:name or module:name"
            fix = f"use {either(options)}, or {fix}" if options else fix
            yield Violation([key], f"{name} is not built in", fix)
        elif name.startswith(GIVEN) and name not in given_functions:
            fix = "run that script again, or put the function in a file and name it as path/to/file.py:name"
            yield Violation([key], f"{name} {GONE}", fix)


def gae_goes_with_ppo(config: Config) -> Violations:
    keys: Keys = [{"stage": config.algorithm}, "adv_estimator"]
    if config.algorithm == "ppo" and config.rl.adv_estimator != "gae":
        yield Violation(keys, "Only GAE uses PPO's critic", "set rl_config.adv_estimator=gae, or run GRPO")
    if config.algorithm != "ppo" and config.rl.adv_estimator == "gae":
        yield Violation(keys, "GAE needs a critic", "set rl_config.adv_estimator=group_norm, or run PPO")


def group_size(config: Config) -> Violations:
    if config.trains and not (config.has_baseline or config.distills):
        problem = "A sample is scored against the others of its prompt, so one alone teaches nothing"
        fix = "set rl_config.n_samples_per_prompt to 2 or more; 8 is usual"
        yield Violation(["n_samples_per_prompt", "adv_estimator"], problem, fix)


def dr_grpo_denominator(config: Config) -> Violations:
    if config.rl.adv_estimator == "dr_grpo" and not config.rl.token_level_loss:
        problem = "Dr. GRPO divides by samples x max_tokens, never by a sequence's own length"
        yield Violation(["adv_estimator", "token_level_loss"], problem, "set rl_config.token_level_loss=true")


def clip_higher_order(config: Config) -> Violations:
    low, high = config.rl.clip_range
    if low > high:
        keys = ["clip_higher_enable", "clip_ratio_low", "clip_ratio_high"]
        problem = "Clip-higher widens the upper bound, but here it is the narrower one"
        yield Violation(keys, problem, f"set rl_config.clip_ratio_high to {low} or more")


def enough_groups_in_flight(config: Config) -> Violations:
    rl, batch = config.rl, config.groups_per_update
    most = (rl.max_staleness + 1) * batch
    if rl.groups_in_flight and rl.max_staleness and not batch <= rl.groups_in_flight <= most:
        problem = f"An update takes {batch} groups, and no more than {most} can be trained within the bound"
        fix = f"set rl_config.groups_in_flight from {batch} to {most}"
        yield Violation(["groups_in_flight", "max_staleness"], problem, fix)


def dual_clip_loss(config: Config) -> Violations:
    if config.rl.clip_ratio_dual and config.rl.policy_loss not in ("ppo", "gspo"):
        problem = "Only the ppo and gspo losses have a dual clip"
        yield Violation(["clip_ratio_dual", "policy_loss"], problem, "set rl_config.clip_ratio_dual=null")


def importance_range(config: Config) -> Violations:
    bounds, keys = config.rl.importance_sampling_range, ["importance_sampling_range"]
    fix = "set rl_config.importance_sampling_range=[0.5,5], or remove it"
    if len(bounds) not in (0, 2):
        yield Violation(keys, "The range is two numbers, the lowest and the highest weight that is kept", fix)
    elif bounds and not 0 <= bounds[0] < 1 < bounds[1]:
        problem = "A fresh token's weight is about 1, so the range must go from 0 or more to either side of 1"
        yield Violation(keys, problem, fix)


def importance_cap(config: Config) -> Violations:
    cap, bounds = config.rl.importance_sampling_cap, config.rl.importance_sampling_range
    if cap and cap < 1 and (config.rl.max_staleness or bounds):
        problem = "A fresh token's weight is about 1, so this cap would cut the weights that are right"
        yield Violation(["importance_sampling_cap"], problem, "set rl_config.importance_sampling_cap=2")
    elif cap and len(bounds) == 2 and cap >= bounds[1] > 1:
        problem = f"The range already gives 0 to weights above {bounds[1]:g}, so none would reach the cap"
        fix = f"set rl_config.importance_sampling_cap below {bounds[1]:g}, or to null"
        yield Violation(["importance_sampling_cap", "importance_sampling_range"], problem, fix)


def training_temperature(config: Config) -> Violations:
    if config.generate.sampling_config.temperature == 0:
        key = "generate_config.sampling_config.temperature"
        problem = "Greedy samples have no log-probability to train on"
        yield Violation([{key: 0}], problem, f"set {key}=1.0; evaluation is greedy anyway")


def room_for_a_response(config: Config) -> Violations:
    limit, prompt = config.generate.max_model_len, config.max_prompt_tokens
    if limit is not None and limit <= prompt:
        whole = prompt + config.max_response_tokens
        problem = f"A prompt of {prompt} tokens would leave no room for a response"
        fix = f"set generate_config.max_model_len={whole}, or lower rl_config.max_prompt_length"
        yield Violation(["max_model_len", "seq_length", "max_prompt_length"], problem, fix)


def reward_source(config: Config) -> Violations:
    if config.needs_rewards and not (config.has_scorer or config.rl.agent or config.rl.environment):
        fix = "set rl_config.rule_reward=true, or name a reward model in reward_config.load"
        fix += ". To learn from a teacher alone, run GRPO with distill_coef above 0" * (
            "teacher" in config.roles
        )
        yield Violation(["rule_reward"], "Nothing would score the samples", fix)
    if "reward" in config.roles and not config.roles["reward"].load:
        fix = "set reward_config.load to a sequence-classification model, or remove reward_config"
        yield Violation([{"reward_config.load": None}], "The reward model has no weights", fix)


def verifier_weights(config: Config) -> Violations:
    count = len(config.rl.verifier_function)
    if config.rl.rule_reward and len(config.rl.verifier_weight) != count:
        fix = f"give {count}, or set rl_config.verifier_weight=null to weigh each by 1"
        yield Violation(["verifier_function", "verifier_weight"], "Each verifier needs one weight", fix)


def filter_metric(config: Config) -> Violations:
    rl = config.rl
    if config.distills:
        return  # no group is filtered out
    if (rl.agent or rl.environment) and not rl.rule_reward:
        return  # groups are filtered by their reward
    if rl.filter_groups_enable and not rl.rule_reward:
        fix = "set rl_config.rule_reward=true, or rl_config.filter_groups_enable=false"
        yield Violation(["filter_groups_enable", "rule_reward"], "Filtering reads a verifier", fix)
    elif rl.filter_groups_enable and rl.filter_groups_metric not in rl.verifier_function:
        keys = ["filter_groups_metric", "verifier_function"]
        fix = f"set rl_config.filter_groups_metric to {either(rl.verifier_function)}"
        yield Violation(keys, "Groups are filtered by the score of one of the run's verifiers", fix)


def overlong_buffer(config: Config) -> Violations:
    rl, max_tokens = config.rl, config.max_response_tokens
    if rl.overlong_buffer_enable and not 0 < rl.overlong_buffer < max_tokens:
        keys = ["overlong_buffer_enable", "overlong_buffer", config.response_key]
        fix = f"set rl_config.overlong_buffer={max(max_tokens // 4, 1)}"
        yield Violation(keys, "The buffer must be above 0 and shorter than the longest response", fix)
    if rl.overlong_buffer_enable and rl.rollout_max_tokens != max_tokens:
        keys = ["rollout_max_tokens", config.response_key]
        fix = f"set rl_config.rollout_max_tokens={max_tokens}, or remove it"
        yield Violation(keys, "The length penalty must reach its full size where responses are cut", fix)


def label_smoothing(config: Config) -> Violations:
    if config.algorithm == "dpo" and config.run.dpo_label_smoothing and config.run.dpo_loss_type != "sigmoid":
        keys = ["dpo_label_smoothing", "dpo_loss_type"]
        fix = "set megatron_training.dpo_label_smoothing=0"
        yield Violation(keys, "Only the sigmoid loss has label smoothing", fix)


ON_POLICY_RULES = rules_in(globals(), Config)
OFFLINE_RULES = (label_smoothing,)
