"""Rules about one role's parallel layout. Those that take a Shape run only when the model is known."""

from math import gcd, lcm

from mindspeed_rl_port.config.rules.violation import NamedRole, Violation, Violations, divisors, either
from mindspeed_rl_port.families.shape import Shape

TP = "tensor_model_parallel_size"
PP = "pipeline_model_parallel_size"
CP = "context_parallel_size"
EP = "expert_model_parallel_size"
CHUNK = "num_layers_per_virtual_pipeline_stage"


def _rank_fix(role: NamedRole) -> str:
    config = role.config
    tp_pp = config.layout.tensor_model_parallel_size * config.layout.pipeline_model_parallel_size
    step = tp_pp * lcm(config.layout.context_parallel_size, config.layout.expert_model_parallel_size)
    below = config.layout.num_ranks // step * step
    counts = [count for count in (below, below + step) if count]
    return f"set {role.ranks_key} to {either(counts)}, or lower the parallel sizes"


def ranks_fit_layout(role: NamedRole) -> Violations:
    if role.config.layout.num_ranks % role.config.layout.ranks_per_replica:
        problem = f"The ranks must be a multiple of TP x PP x CP = {role.config.layout.ranks_per_replica}"
        yield Violation(role.keys("num_ranks", TP, PP, CP), problem, _rank_fix(role))


def ranks_fit_experts(role: NamedRole) -> Violations:
    config = role.config
    ep = config.layout.expert_model_parallel_size
    needed = config.layout.tensor_model_parallel_size * ep * config.layout.pipeline_model_parallel_size
    if ep > 1 and config.layout.num_ranks % needed:
        problem = f"The ranks must be a multiple of TP x EP x PP = {needed}"
        yield Violation(role.keys("num_ranks", TP, EP, PP), problem, _rank_fix(role))


def hybrid_cp_degree(role: NamedRole) -> Violations:
    cp, degree = role.config.layout.context_parallel_size, role.config.layout.ulysses_degree_in_cp
    if (
        role.config.layout.context_parallel_algo == "hybrid_cp_algo"
        and cp > 1
        and (not degree or cp % degree)
    ):
        yield Violation(
            role.keys("context_parallel_algo", CP, "ulysses_degree_in_cp"),
            "Hybrid context parallelism needs a Ulysses degree that divides CP",
            f"set {role.section}.ulysses_degree_in_cp to {either(divisors(cp))}",
        )


def virtual_pipeline(role: NamedRole) -> Violations:
    config = role.config
    if not config.layout.num_layers_per_virtual_pipeline_stage:
        return
    if config.layout.pipeline_model_parallel_size < 2:
        fix = f"set {role.section}.{PP}=2, or {role.section}.{CHUNK}=null"
        yield Violation(role.keys(CHUNK, PP), "A virtual pipeline needs at least 2 stages", fix)
    if config.layout.num_layer_list:
        problem = "Both keys say how to cut the layers"
        fix = f"set {role.section}.num_layer_list=null, and even out the stages with noop_layers"
        yield Violation(role.keys(CHUNK, "num_layer_list"), problem, fix)


def layer_list_length(role: NamedRole) -> Violations:
    sizes, stages = role.config.layout.num_layer_list, role.config.layout.pipeline_model_parallel_size
    if sizes and len(sizes) != stages:
        fix = f"give {stages} numbers, or set {role.section}.num_layer_list=null for an even split"
        yield Violation(role.keys("num_layer_list", PP), "The list needs one number for each stage", fix)


def noop_layers_distinct(role: NamedRole) -> Violations:
    if len(set(role.config.layout.noop_layers)) < len(role.config.layout.noop_layers):
        yield Violation(role.keys("noop_layers"), "A layer is listed twice", "list each layer once")


def sizes_divide_by_tp(role: NamedRole, shape: Shape) -> Violations:
    sizes = {
        "num_attention_heads": shape.heads,
        "num_query_groups (KV heads)": shape.kv_heads,
        "ffn_hidden_size": shape.dense_ffn,
        "moe_ffn_hidden_size": 0 if role.config.layout.moe_tp_extend_ep else shape.expert_ffn,
        "shared experts' FFN size": shape.shared_experts * shape.expert_ffn,
    }
    if uneven := {
        key: size for key, size in sizes.items() if size % role.config.layout.tensor_model_parallel_size
    }:
        yield Violation(
            role.keys(TP) | uneven,
            "Tensor parallelism must cut these sizes evenly",
            f"set {role.section}.{TP} to {either(divisors(gcd(*sizes.values())))}; "
            "context parallelism takes any size",
        )


def sequence_parallel_required(role: NamedRole, shape: Shape) -> Violations:
    config = role.config
    needed = config.layout.tensor_model_parallel_size > 1 and shape.needs_sequence_parallel
    if needed and not config.layout.sequence_parallel:
        yield Violation(
            role.keys(TP, "sequence_parallel"),
            "With TP above 1, experts and latent attention are exact only under sequence parallelism",
            f"set {role.section}.sequence_parallel=true",
        )


def experts_divide_by_ep(role: NamedRole, shape: Shape) -> Violations:
    config = role.config
    ep = config.layout.expert_model_parallel_size
    tp = config.layout.tensor_model_parallel_size if config.layout.moe_tp_extend_ep else 1
    if not shape.experts and ep > 1:
        yield Violation(role.keys(EP), "This model has no experts", f"set {role.section}.{EP}=1")
    elif shape.experts % (tp * ep):
        keys = role.keys(EP, TP, "moe_tp_extend_ep") if tp > 1 else role.keys(EP)
        fix = f"set {role.section}.moe_tp_extend_ep=false"
        if shape.experts % tp == 0:
            fix = f"set {role.section}.{EP} to {either(divisors(shape.experts // tp))}"
        problem = f"The experts cannot be spread evenly over {tp * ep} ranks"
        yield Violation(keys | {"num_experts": shape.experts}, problem, fix)


def layers_fill_pipeline(role: NamedRole, shape: Shape) -> Violations:
    config = role.config
    stages, chunk = (
        config.layout.pipeline_model_parallel_size,
        config.layout.num_layers_per_virtual_pipeline_stage,
    )
    slots = shape.layers + len(set(config.layout.noop_layers))
    layers = {"layers, no-op ones included": slots}
    if any(index >= slots for index in config.layout.noop_layers):
        fix = f"use indices from 0 to {slots - 1}"
        yield Violation(role.keys("noop_layers") | layers, "A no-op layer lies past the last layer", fix)
    if config.layout.num_layer_list and sum(config.layout.num_layer_list) != slots:
        problem = f"The list adds up to {sum(config.layout.num_layer_list)}"
        fix = f"make it add up to {slots}, or set {role.section}.num_layer_list=null for an even split"
        yield Violation(role.keys("num_layer_list") | layers, problem, fix)
    if chunk and slots % (stages * chunk):
        fix = f"add {-slots % (stages * chunk)} to {role.section}.noop_layers and to num_layers, if it is set"
        if slots % stages == 0:
            fix = f"set {role.section}.{CHUNK} to {either(divisors(slots // stages))}"
        problem = f"The layers must be a multiple of PP x chunk size = {stages * chunk}"
        yield Violation(role.keys(CHUNK, PP) | layers, problem, fix)


def attention_heads(role: NamedRole, shape: Shape) -> Violations:
    if shape.kv_heads and shape.heads % shape.kv_heads:
        yield Violation(
            {"num_attention_heads": shape.heads, "num_query_groups": shape.kv_heads},
            "Each KV head must serve the same number of query heads",
            f"set num_query_groups to {either(divisors(shape.heads))}",
        )
    if shape.attention_sizes().get("kv_channels", 0) % 2:
        problem = "RoPE turns pairs of channels"
        yield Violation({"kv_channels": shape.head_dim}, problem, "set kv_channels to an even number")


def router_groups(role: NamedRole, shape: Shape) -> Violations:
    groups, top_groups = shape.router_groups or 1, shape.top_groups or 1
    keys = {"num_experts": shape.experts, "moe_router_num_groups": groups}
    if shape.experts % groups:
        fix = f"set moe_router_num_groups to {either(divisors(shape.experts))}"
        yield Violation(keys, "The groups must hold equally many experts", fix)
    elif top_groups > groups or shape.top_k > shape.experts // groups * top_groups:
        keys |= {"moe_router_group_topk": top_groups, "moe_router_topk": shape.top_k}
        problem = "The router is asked for more groups or experts than it can reach"
        yield Violation(keys, problem, "lower moe_router_topk or moe_router_group_topk")


LAYOUT_RULES = (
    ranks_fit_layout,
    ranks_fit_experts,
    hybrid_cp_degree,
    virtual_pipeline,
    layer_list_length,
    noop_layers_distinct,
)
SHAPE_RULES = (
    sizes_divide_by_tp,
    sequence_parallel_required,
    experts_divide_by_ep,
    layers_fill_pipeline,
    attention_heads,
    router_groups,
)
