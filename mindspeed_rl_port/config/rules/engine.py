"""Rules about optimizers, packing, the placement of roles and the profiler."""

from mindspeed_rl_port.config.resolve import torchrun_world_size
from mindspeed_rl_port.config.rules.base import Keys, NamedRole, Violation, Violations, rules_in
from mindspeed_rl_port.config.rules.layout import CHUNK, CP, EP, PP, TP
from mindspeed_rl_port.config.schema.config import BatchKind, Config
from mindspeed_rl_port.config.schema.role import LAYOUT_DEPENDENT_TERMS, ROLES

_PACKING_SPELLINGS = (
    ("reset_attention_mask", "reset_position_ids"),
    ("no_pad_to_seq_lengths", "variable_seq_lengths"),
)
_PROCESS_LAYOUT = f"""
    num_ranks {TP} {PP} {CP} {EP} {CHUNK} context_parallel_algo ulysses_degree_in_cp moe_tp_extend_ep
    sequence_parallel num_layer_list noop_layers""".split()


def passes(config: Config) -> list[BatchKind]:
    """The kinds of pass over a batch that this run makes."""
    kinds = ["update", "actor_forward"] if config.on_policy else ["update"]
    for name in list(config.roles)[1:]:
        kinds += [f"{name}_update"] * ROLES[name].trained + [f"{name}_forward"]
    return kinds


def recompute_settings(role: NamedRole) -> Violations:
    granularity, layers = role.layout.recompute_granularity, role.layout.recompute_num_layers
    keys = ["recompute_granularity", "recompute_method", "recompute_num_layers"]
    if granularity == "full" and not (role.layout.recompute_method and layers):
        fix = f"set {role.section}.recompute_method=uniform and {role.section}.recompute_num_layers=1"
        yield Violation(keys, "Full recompute needs a method and a number of layers", fix)
    if granularity == "selective" and layers:
        fix = f"set {role.section}.recompute_num_layers=null"
        yield Violation(keys, "Selective recompute applies to every layer", fix)


def overlapped_gather(role: NamedRole) -> Violations:
    keys = ["overlap_param_gather", "use_distributed_optimizer", "overlap_grad_reduce"]
    if role.config.optimizer.overlap_param_gather and not all(map(role.config.value_of, keys)):
        fix = f"set all three to true, or {role.section}.overlap_param_gather=false"
        yield Violation(keys, "Overlapping the parameter gather needs the other two", fix)


def learning_rate_range(role: NamedRole) -> Violations:
    if role.config.optimizer.min_lr > role.config.optimizer.lr:
        fix = f"set {role.section}.min_lr to {role.config.optimizer.lr} or less"
        yield Violation(["lr", "min_lr"], "The final rate is above the peak rate", fix)


def balance_loss_kind(role: NamedRole) -> Violations:
    kind = role.config.moe_router_load_balancing_type
    if kind == "sinkhorn" or (role.config.moe_aux_loss_coeff and kind not in ("aux_loss", "seq_aux_loss")):
        problem = "Experts are balanced by a loss over each micro-batch or over each sequence, or not at all"
        fix = "set moe_router_load_balancing_type to aux_loss or seq_aux_loss"
        yield Violation(["moe_aux_loss_coeff", "moe_router_load_balancing_type"], problem, fix)


def packing_flags(config: Config) -> Violations:
    """Files from before the renames set the older spelling true and may leave the newer one false."""
    for name, role in config.roles.items():
        for spellings in _PACKING_SPELLINGS:
            stated = [key for key in spellings if role.value_of(key) is not None]
            if config.rl.use_remove_padding and stated and not any(map(role.value_of, stated)):
                keys: Keys = ["use_remove_padding", NamedRole(name, role).keys(*stated)]
                fix = f"remove {' and '.join(stated)}, or set rl_config.use_remove_padding=false"
                yield Violation(keys, f"Packing implies {spellings[0]}", fix)


def shared_prompt_is_exact(config: Config) -> Violations:
    for name, role in config.trained_roles.items():
        terms = [key for key in LAYOUT_DEPENDENT_TERMS if role.value_of(key)]
        if config.rl.share_prompt and terms:
            keys: Keys = ["share_prompt", NamedRole(name, role).keys(*terms)]
            fix = f"set rl_config.share_prompt=false, or {' and '.join(terms)} to 0"
            yield Violation(keys, "Computing a prompt once would change these terms", fix)


def budget_holds_longest_sample(config: Config) -> Violations:
    longest = config.max_sample_tokens * config.sequences_per_row
    prompt = {"longest prompt": config.max_prompt_tokens}
    lengths: Keys = [prompt, config.response_key] if config.on_policy else ["seq_length"]
    for kind in passes(config):
        budget, key = config.batch_limits(kind).max_tokens, config.budget_key(kind)
        if budget is not None and budget < longest:
            row = "pair" if config.algorithm == "dpo" else "sample"
            problem = f"The longest allowed {row} has {longest} tokens and would not fit"
            fix, room = f"set rl_config.{key} to {longest} or more", budget - config.max_prompt_tokens
            if config.rl.has_agent and room >= config.generate.sampling_config.max_tokens:
                fix += f", or rl_config.max_total_response_length to {room} or less"
            yield Violation([key, *lengths], problem, fix)


def colocated_ranks(config: Config) -> Violations:
    actor, *others = (NamedRole(name, role) for name, role in config.roles.items())
    for other in others:
        if config.rl.use_integrated_worker and other.layout.num_ranks > actor.layout.num_ranks:
            problem = "A role that shares the actor's devices cannot have more ranks than the actor"
            fix = f"set {other.ranks_key}={actor.layout.num_ranks}, or rl_config.use_integrated_worker=false"
            yield Violation([other.keys("num_ranks"), actor.keys("num_ranks")], problem, fix)


def torchrun_launch(config: Config) -> Violations:
    world_size, actor = torchrun_world_size(), NamedRole("actor", config.actor)
    if world_size is None:
        return
    if config.on_policy:
        fix = f"start it with python, and give the ranks in {actor.ranks_key}"
        yield Violation([{"stage": config.algorithm}], "Only DPO and SFT run under torchrun", fix)
        return
    if actor.layout.num_ranks != world_size:
        problem = f"torchrun started {world_size} processes"
        yield Violation([actor.keys("num_ranks")], problem, f"set {actor.ranks_key}={world_size}")
    if "ref" not in config.roles:
        return
    ref = NamedRole("ref", config.roles["ref"])
    differing = [key for key in _PROCESS_LAYOUT if ref.config.value_of(key) != actor.config.value_of(key)]
    if differing or not config.rl.use_integrated_worker:
        yield Violation(
            ["use_integrated_worker", ref.keys(*differing), actor.keys(*differing)],
            "Under torchrun the reference lives in the actor's processes, in the actor's layout",
            "keep use_integrated_worker true and remove ref_config and reference_resource "
            "(ref_model names its weights), or start the run with python",
        )


def profile_is_not_empty(config: Config) -> Violations:
    settings = config.profiler.integrated
    if settings.profile and 0 <= settings.profile_step_end <= settings.profile_step_start:
        fix = f"set profiler_config.integrated.profile_step_end={settings.profile_step_start + 1}"
        yield Violation(["profile_step_start", "profile_step_end"], "The last step is excluded", fix)
    ranks = max(role.layout.num_ranks for role in config.roles.values())
    if settings.profile and settings.profile_ranks != "all" and max(settings.profile_ranks) >= ranks:
        problem = f"The ranks go from 0 to {ranks - 1}"
        yield Violation(["profile_ranks"], problem, "list some of those, or `all`")
    if settings.profile and settings.stage == "actor_generate" and config.separate_devices:
        keys = [
            {
                "profiler_config.integrated.stage": settings.stage,
                "rl_config.rollout_resource.num_npus": config.separate_devices,
            }
        ]
        fix = "trace another stage, or remove rl_config.rollout_resource for the traced run"
        yield Violation(keys, "Only the trainer's ranks are traced, and they do not sample", fix)


TRAINED_ROLE_RULES = rules_in(globals(), NamedRole)
RUN_RULES = rules_in(globals(), Config)
