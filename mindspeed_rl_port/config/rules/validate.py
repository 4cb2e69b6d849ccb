"""Check a Config before anything starts: `validate` refuses what cannot work, `notices` warns.

A rule is a generator of Violations, and is named after its function.
"""

from collections.abc import Iterable, Iterator, Mapping

from mindspeed_rl_port.config.mindspeed.model_blocks import has_block, hf_config_from_block
from mindspeed_rl_port.config.rules.agents import AGENT_RULES
from mindspeed_rl_port.config.rules.algorithm import OFFLINE_RULES, ON_POLICY_RULES
from mindspeed_rl_port.config.rules.base import NamedRole, Rule, Violation, Violations, look_up
from mindspeed_rl_port.config.rules.data import DATA_RULES
from mindspeed_rl_port.config.rules.engine import RUN_RULES, TRAINED_ROLE_RULES, passes
from mindspeed_rl_port.config.rules.evaluation import best_metric
from mindspeed_rl_port.config.rules.layout import LAYOUT_RULES, SHAPE_RULES
from mindspeed_rl_port.config.rules.lora import lora_targets, shared_backbone
from mindspeed_rl_port.config.rules.replay import replay_needs_experts, vllm_returns_routes
from mindspeed_rl_port.config.rules.rollout import VLLM_RULES, VLLM_SHAPE_RULES, expects_vllm
from mindspeed_rl_port.config.rules.stops import stop_tokens_exist, stop_warnings
from mindspeed_rl_port.config.rules.teacher import TEACHER_RULES, teacher_warnings
from mindspeed_rl_port.config.rules.vllm_lora import VLLM_LORA_RULES
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.generation import VllmSettings
from mindspeed_rl_port.config.schema.role import LAYOUT_DEPENDENT_TERMS
from mindspeed_rl_port.config.schema.section import Key
from mindspeed_rl_port.errors import UserError, show
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.shape import Fields, Shape


def validate(
    config: Config, architectures: Mapping[str, Fields] | None = None, *, require_inputs: bool = False
) -> None:
    """Raise one UserError that lists every violation.

    `architectures` maps a role's name to its config.json. Without one the role's model block stands in,
    and without that the rules on shapes do not fire. `require_inputs` also asks for a model and data.
    """
    reports = []
    for name, role in config.roles.items():
        reports += _role_reports(NamedRole(name, role), (architectures or {}).get(name), config)
    algorithm_rules = (*ON_POLICY_RULES, *AGENT_RULES, *TEACHER_RULES) if config.on_policy else OFFLINE_RULES
    reports += _reports((*RUN_RULES, *DATA_RULES, *algorithm_rules, best_metric, shared_backbone), config)
    if expects_vllm(config):
        reports += _reports((*VLLM_RULES, vllm_returns_routes), config)
    if require_inputs:
        reports += _reports([inputs_named], config)
    # A reference that copies the actor's layout would repeat each of the actor's faults.
    found = [report for report in dict.fromkeys(reports) if _as_actor(report) not in set(reports) - {report}]
    if found:
        count = "1 problem" if len(found) == 1 else f"{len(found)} problems"
        raise UserError("\n\n".join([f"The config has {count}.", *found]))


def inputs_named(config: Config) -> Violations:
    if not config.actor.load:
        fix = "set megatron_training.load to a Hugging Face folder or hub id"
        yield Violation([{"megatron_training.load": None}], "There is no model to start from", fix)
    if config.trains and not config.data.data_path:
        fix = "set megatron_training.data_path to a file, a folder or a hub id"
        if config.rl.environment:
            fix += '. If `reset` gives the prompt, lines such as {"seed": 1} and {"seed": 2} are enough'
        yield Violation([{"megatron_training.data_path": None}], "There is no data to train on", fix)


def _as_actor(report: str) -> str:
    return report.replace("ref_config.", "actor_config.").replace("reference_resource", "actor_resource")


def _reports(rules: Iterable[Rule], subject: NamedRole | Config, *shape: Shape) -> list[str]:
    return [
        f"[{rule.__name__.replace('_', '-')}] {problem}.\n"
        + "".join(f"    {key} = {show(value)}\n" for key, value in look_up(keys, subject).items())
        + f"  Fix: {fix}."
        for rule in rules
        for keys, problem, fix in rule(subject, *shape)
    ]


def _role_reports(role: NamedRole, hf_config: Fields | None, config: Config) -> list[str]:
    reports = _reports(LAYOUT_RULES, role)
    if role.name in config.trained_roles:
        reports += _reports(TRAINED_ROLE_RULES, role)
    if hf_config is None and has_block(role.config):
        try:
            hf_config = hf_config_from_block(role.config)
        except UserError as error:
            reports += [f"[model-block] {line}" for line in str(error).splitlines()]
    if hf_config is not None:
        reports += _reports((*SHAPE_RULES, lora_targets), role, shape_of(hf_config))
        if role.name == "actor":
            rules = (
                stop_tokens_exist,
                replay_needs_experts,
                *((*VLLM_SHAPE_RULES, *VLLM_LORA_RULES) if expects_vllm(config) else ()),
            )
            reports += _reports(rules, config, shape_of(hf_config))
    return reports


def notices(config: Config) -> list[str]:
    """Start-up warnings, then one line for the stated keys that have no effect."""
    lines = [*config.warnings, *_warnings(config)]
    if idle := sorted({*config.hints, *_idle_keys(config)}):
        lines.append(f"No effect in this run: {', '.join(idle)}.")
    return lines


def _warnings(config: Config) -> Iterator[str]:
    rl, generate = config.rl, config.generate
    for key in LAYOUT_DEPENDENT_TERMS:
        if value := max(getattr(role, key) for role in config.trained_roles.values()):
            yield f"{key}={value} makes the result depend on the layout, and prompts are not shared."
    if not config.on_policy:
        return
    yield from stop_warnings(config)
    yield from teacher_warnings(config)
    room = config.max_sample_tokens - config.max_prompt_tokens
    if 0 < room < config.max_response_tokens:
        yield (
            f"generate_config.max_model_len={generate.max_model_len} caps the response to the longest prompt "
            f"at {room} tokens, below {config.response_key}={config.max_response_tokens}."
        )
    if rl.max_staleness and rl.episode_concurrency and config.data.valid_data_path:
        yield (
            "Stale episodes stay open during an evaluation, so twice rl_config.episode_concurrency "
            "may then be open at once."
        )
    if "critic" in config.roles and rl.critic_warmup >= config.run.train_iters > 0:
        yield f"rl_config.critic_warmup={rl.critic_warmup} covers the whole run, so the actor is not trained."


def _idle_keys(config: Config) -> Iterator[str]:
    """Keys moved from their default whose feature is switched off."""
    rl = config.rl
    budgets = {config.budget_key(kind) for kind in passes(config) if config.batch_limits(kind).max_tokens}
    keys_by_feature = {
        "clip_ratio_low clip_ratio_high": rl.clip_higher_enable,
        "overlong_buffer overlong_buffer_penalty_factor": rl.overlong_buffer_enable,
        "overlong_buffer_enable": config.has_scorer or config.has_baseline,
        "filter_groups_max_batches": rl.filter_groups_enable,
        "groups_in_flight": rl.max_staleness,
        "offload_train_param offload_train_grad offload_train_optimizer": not config.separate_devices,
        "gamma lam cliprange_value critic_warmup": "critic" in config.roles,
        "clip_ratio": not rl.clip_higher_enable,
        "kl_target kl_horizon": rl.kl_ctrl_type == "adaptive",
        "token_level_loss": config.algorithm != "dpo",
        "kl_penalty use_kl_in_reward kl_ctrl_type ref_model": "ref" in config.roles,
        "reward_model_weight": "reward" in config.roles,
        "distill_coef": "teacher" in config.roles,
        "hccl_buffersize": config.run.device in ("npu", "auto"),
        "endpoint_host endpoint_port": rl.agent,
        "beta": config.algorithm == "dpo",
        "actor_forward_micro_batch_size ref_forward_micro_batch_size": not rl.use_dynamic_bsz,
        "dpo_loss_type dpo_label_smoothing": config.algorithm == "dpo",
        "refer_model_iter": "ref" in config.roles and config.run.ref_model,
        **{key: key in budgets for key in type(rl).model_fields if key.endswith("max_packing_token_size")},
        **{key: budgets for key in type(rl).model_fields if key.endswith("dynamic_max_batch_size")},
    }
    if config.on_policy:
        keys_by_feature[" ".join(VllmSettings.model_fields)] = config.may_use_vllm
        keys_by_feature["eplb_token_save_path"] = False
    yield from _changed(config.file_keys(), keys_by_feature)
    for role in config.trained_roles.values():
        role_keys_by_feature = {
            "micro_batch_size": not rl.use_dynamic_bsz,
            "ulysses_degree_in_cp": role.layout.context_parallel_algo == "hybrid_cp_algo",
            "recompute_method recompute_num_layers": role.layout.recompute_granularity == "full",
            "attention_mask_type": False,  # both kinds of mask give causal attention
        }
        yield from _changed(role.walk(), role_keys_by_feature)


def _changed(keys: Iterable[Key], keys_by_feature: Mapping[str, object]) -> set[str]:
    idle = {name for names, is_on in keys_by_feature.items() if not is_on for name in names.split()}
    return idle & {key.path[-1] for key in keys if key.value != key.default}
