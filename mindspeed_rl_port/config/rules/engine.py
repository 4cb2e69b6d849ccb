"""Rules about optimizers, packing and the placement of roles."""

from mindspeed_rl_port.config.resolve import torchrun_world_size
from mindspeed_rl_port.config.rules.layout import CHUNK, CP, EP, PP, TP
from mindspeed_rl_port.config.rules.violation import NamedRole, Violation, Violations
from mindspeed_rl_port.config.schema.config import BatchKind, Config
from mindspeed_rl_port.config.schema.role import ROLES

_PACKING_SPELLINGS = (
    ("reset_attention_mask", "reset_position_ids"),
    ("no_pad_to_seq_lengths", "variable_seq_lengths"),
)
_OWN_BUDGETS: dict[BatchKind, str] = {
    "update": "update_max_packing_token_size",
    "actor_forward": "actor_max_packing_token_size",
    "ref_forward": "ref_max_packing_token_size",
}
_PROCESS_LAYOUT = (
    "num_ranks",
    TP,
    PP,
    CP,
    EP,
    CHUNK,
    "context_parallel_algo",
    "ulysses_degree_in_cp",
    "moe_tp_extend_ep",
    "sequence_parallel",
    "num_layer_list",
    "noop_layers",
)


def passes(config: Config) -> list[BatchKind]:
    """The kinds of pass over a batch that this run makes."""
    kinds = ["update", *(["actor_forward"] if config.on_policy else [])]
    for name in list(config.roles)[1:]:
        kinds += [f"{name}_update"] * ROLES[name].trained + [f"{name}_forward"]
    return kinds


def budget_key(config: Config, kind: BatchKind) -> str:
    """The key of rl_config that gives this pass its token budget."""
    own = _OWN_BUDGETS.get(kind)
    return own if own and getattr(config.rl, own) else "max_packing_token_size"


def recompute_settings(role: NamedRole) -> Violations:
    config = role.config
    keys = role.keys("recompute_granularity", "recompute_method", "recompute_num_layers")
    if config.layout.recompute_granularity == "full" and not (
        config.layout.recompute_method and config.layout.recompute_num_layers
    ):
        fix = f"set {role.section}.recompute_method=uniform and {role.section}.recompute_num_layers=1"
        yield Violation(keys, "Full recompute needs a method and a number of layers", fix)
    if config.layout.recompute_granularity == "selective" and config.layout.recompute_num_layers:
        fix = f"set {role.section}.recompute_num_layers=null"
        yield Violation(keys, "Selective recompute applies to every layer", fix)


def overlapped_gather(role: NamedRole) -> Violations:
    config = role.config
    if config.optimizer.overlap_param_gather and not (
        config.optimizer.use_distributed_optimizer and config.optimizer.overlap_grad_reduce
    ):
        yield Violation(
            role.keys("overlap_param_gather", "use_distributed_optimizer", "overlap_grad_reduce"),
            "Overlapping the parameter gather needs the other two",
            f"set all three to true, or {role.section}.overlap_param_gather=false",
        )


def learning_rate_range(role: NamedRole) -> Violations:
    if role.config.optimizer.min_lr > role.config.optimizer.lr:
        fix = f"set {role.section}.min_lr to {role.config.optimizer.lr} or less"
        yield Violation(role.keys("lr", "min_lr"), "The final rate is above the peak rate", fix)


def balance_loss_kind(role: NamedRole) -> Violations:
    config = role.config
    kind = config.moe_router_load_balancing_type
    if kind == "sinkhorn" or (config.moe_aux_loss_coeff and kind not in ("aux_loss", "seq_aux_loss")):
        yield Violation(
            role.keys("moe_aux_loss_coeff", "moe_router_load_balancing_type"),
            "Experts are balanced by a loss over each micro-batch or over each sequence, or not at all",
            "set moe_router_load_balancing_type to aux_loss or seq_aux_loss",
        )


def packing_flags(config: Config) -> Violations:
    """Files from before the renames set the older spelling true and may leave the newer one false."""
    if not config.rl.use_remove_padding:
        return
    for name, role in config.roles.items():
        for spellings in _PACKING_SPELLINGS:
            stated = [key for key in spellings if role.value_of(key) is not None]
            if stated and not any(role.value_of(key) for key in stated):
                yield Violation(
                    {"rl_config.use_remove_padding": True} | NamedRole(name, role).keys(*stated),
                    f"Packing implies {spellings[0]}",
                    f"remove {' and '.join(stated)}, or set rl_config.use_remove_padding=false",
                )


def shared_prompt_is_exact(config: Config) -> Violations:
    for name, role in config.trained_roles.items():
        terms = [key for key in ("hidden_dropout", "moe_aux_loss_coeff") if role.value_of(key)]
        if config.rl.share_prompt and terms:
            yield Violation(
                {"rl_config.share_prompt": True} | NamedRole(name, role).keys(*terms),
                "Computing a prompt once would change these terms",
                f"set rl_config.share_prompt=false, or {' and '.join(terms)} to 0",
            )


def budget_holds_longest_sample(config: Config) -> Violations:
    longest = config.max_sample_tokens * config.sequences_per_row
    lengths = {
        "longest prompt": config.max_prompt_tokens,
        "generate_config.sampling_config.max_tokens": config.generate.sampling_config.max_tokens,
    }
    if not config.on_policy:
        lengths = {"megatron_training.seq_length": config.max_sample_tokens}
    for kind in passes(config):
        budget, key = config.batch_limits(kind).max_tokens, f"rl_config.{budget_key(config, kind)}"
        if budget is not None and budget < longest:
            row = "pair" if config.algorithm == "dpo" else "sample"
            problem = f"The longest allowed {row} has {longest} tokens and would not fit"
            yield Violation({key: budget} | lengths, problem, f"set {key} to {longest} or more")


def colocated_ranks(config: Config) -> Violations:
    actor = NamedRole("actor", config.actor)
    for name, role in config.roles.items():
        if config.rl.use_integrated_worker and role.layout.num_ranks > config.actor.layout.num_ranks:
            other = NamedRole(name, role)
            yield Violation(
                other.keys("num_ranks") | actor.keys("num_ranks"),
                "A role that shares the actor's devices cannot have more ranks than the actor",
                f"set {other.ranks_key}={config.actor.layout.num_ranks}, "
                f"or rl_config.use_integrated_worker=false",
            )


def torchrun_launch(config: Config) -> Violations:
    world_size = torchrun_world_size()
    if world_size is None:
        return
    actor = NamedRole("actor", config.actor)
    if config.on_policy:
        fix = f"start it with python, and give the ranks in {actor.ranks_key}"
        yield Violation({"stage": config.algorithm}, "Only DPO and SFT run under torchrun", fix)
        return
    if config.actor.layout.num_ranks != world_size:
        problem = f"torchrun started {world_size} processes"
        yield Violation(actor.keys("num_ranks"), problem, f"set {actor.ranks_key}={world_size}")
    if "ref" not in config.roles:
        return
    differing = [
        key for key in _PROCESS_LAYOUT if config.roles["ref"].value_of(key) != config.actor.value_of(key)
    ]
    if differing or not config.rl.use_integrated_worker:
        yield Violation(
            {"rl_config.use_integrated_worker": config.rl.use_integrated_worker}
            | NamedRole("ref", config.roles["ref"]).keys(*differing)
            | actor.keys(*differing),
            "Under torchrun the reference lives in the actor's processes, in the actor's layout",
            "keep use_integrated_worker true and remove ref_config and reference_resource "
            "(ref_model names its weights), or start the run with python",
        )


TRAINED_ROLE_RULES = (recompute_settings, overlapped_gather, learning_rate_range, balance_loss_kind)
RUN_RULES = (
    packing_flags,
    shared_prompt_is_exact,
    budget_holds_longest_sample,
    colocated_ranks,
    torchrun_launch,
)
