"""Rules about one role's parallel layout. Those that take a Shape run only when the model is known."""

from math import gcd, lcm

from mindspeed_rl_port.config.rules.base import NamedRole, Violation, Violations, divisors, either, rules_in
from mindspeed_rl_port.families.shape import Shape

TP = "tensor_model_parallel_size"
PP = "pipeline_model_parallel_size"
CP = "context_parallel_size"
EP = "expert_model_parallel_size"
CHUNK = "num_layers_per_virtual_pipeline_stage"


def _rank_fix(role: NamedRole) -> str:
    layout = role.layout
    tp_pp = layout.tensor_model_parallel_size * layout.pipeline_model_parallel_size
    step = tp_pp * lcm(layout.context_parallel_size, layout.expert_model_parallel_size)
    below = layout.num_ranks // step * step
    counts = [count for count in (below, below + step) if count]
    return f"set {role.ranks_key} to {either(counts)}, or lower the parallel sizes"


def ranks_fit_layout(role: NamedRole) -> Violations:
    if role.layout.num_ranks % role.layout.ranks_per_replica:
        problem = f"The ranks must be a multiple of TP x PP x CP = {role.layout.ranks_per_replica}"
        yield Violation(["num_ranks", TP, PP, CP], problem, _rank_fix(role))


def ranks_fit_experts(role: NamedRole) -> Violations:
    layout, ep = role.layout, role.layout.expert_model_parallel_size
    needed = layout.tensor_model_parallel_size * ep * layout.pipeline_model_parallel_size
    if ep > 1 and layout.num_ranks % needed:
        problem = f"The ranks must be a multiple of TP x EP x PP = {needed}"
        yield Violation(["num_ranks", TP, EP, PP], problem, _rank_fix(role))


def hybrid_cp_degree(role: NamedRole) -> Violations:
    cp, degree = role.layout.context_parallel_size, role.layout.ulysses_degree_in_cp
    if role.layout.context_parallel_algo == "hybrid_cp_algo" and cp > 1 and (not degree or cp % degree):
        problem = "Hybrid context parallelism needs a Ulysses degree that divides CP"
        fix = f"set {role.section}.ulysses_degree_in_cp to {either(divisors(cp))}"
        yield Violation(["context_parallel_algo", CP, "ulysses_degree_in_cp"], problem, fix)


def virtual_pipeline(role: NamedRole) -> Violations:
    chunk = role.layout.num_layers_per_virtual_pipeline_stage
    if chunk and role.layout.pipeline_model_parallel_size < 2:
        fix = f"set {role.section}.{PP}=2, or {role.section}.{CHUNK}=null"
        yield Violation([CHUNK, PP], "A virtual pipeline needs at least 2 stages", fix)
    if chunk and role.layout.num_layer_list:
        problem = "Both keys say how to cut the layers"
        fix = f"set {role.section}.num_layer_list=null, and even out the stages with noop_layers"
        yield Violation([CHUNK, "num_layer_list"], problem, fix)


def layer_list_length(role: NamedRole) -> Violations:
    sizes, stages = role.layout.num_layer_list, role.layout.pipeline_model_parallel_size
    if sizes and len(sizes) != stages:
        fix = f"give {stages} numbers, or set {role.section}.num_layer_list=null for an even split"
        yield Violation(["num_layer_list", PP], "The list needs one number for each stage", fix)


def noop_layers_distinct(role: NamedRole) -> Violations:
    if len(set(role.layout.noop_layers)) < len(role.layout.noop_layers):
        yield Violation(["noop_layers"], "A layer is listed twice", "list each layer once")


def sizes_divide_by_tp(role: NamedRole, shape: Shape) -> Violations:
    sizes = {
        "num_attention_heads": shape.heads,
        "num_query_groups (KV heads)": shape.kv_heads,
        "ffn_hidden_size": shape.dense_ffn,
        "moe_ffn_hidden_size": 0 if role.layout.moe_tp_extend_ep else shape.expert_ffn,
        "shared experts' FFN size": shape.shared_ffn,
        "linear_num_key_heads": shape.delta.key_heads if shape.delta else 0,
    }
    uneven = {key: size for key, size in sizes.items() if size % role.layout.tensor_model_parallel_size}
    if uneven:
        fitting = either(divisors(gcd(*sizes.values())))
        fix = f"set {role.section}.{TP} to {fitting}; context parallelism takes any size"
        yield Violation([TP, uneven], "Tensor parallelism must cut these sizes evenly", fix)


def sequence_parallel_required(role: NamedRole, shape: Shape) -> Violations:
    needed = role.layout.tensor_model_parallel_size > 1 and shape.needs_sequence_parallel
    if needed and not role.layout.sequence_parallel:
        problem = "With TP above 1, experts and latent attention are exact only under sequence parallelism"
        fix = f"set {role.section}.sequence_parallel=true"
        yield Violation([TP, "sequence_parallel"], problem, fix)


def experts_divide_by_ep(role: NamedRole, shape: Shape) -> Violations:
    ep = role.layout.expert_model_parallel_size
    tp = role.layout.tensor_model_parallel_size if role.layout.moe_tp_extend_ep else 1
    if not shape.experts and ep > 1:
        yield Violation([EP], "This model has no experts", f"set {role.section}.{EP}=1")
    elif shape.experts % (tp * ep):
        keys = [EP, TP, "moe_tp_extend_ep"] if tp > 1 else [EP]
        fix = f"set {role.section}.moe_tp_extend_ep=false"
        if shape.experts % tp == 0:
            fix = f"set {role.section}.{EP} to {either(divisors(shape.experts // tp))}"
        problem = f"The experts cannot be spread evenly over {tp * ep} ranks"
        yield Violation([*keys, {"num_experts": shape.experts}], problem, fix)


def layers_fill_pipeline(role: NamedRole, shape: Shape) -> Violations:
    layout = role.layout
    stages, chunk = layout.pipeline_model_parallel_size, layout.num_layers_per_virtual_pipeline_stage
    slots = shape.layers + len(set(layout.noop_layers))
    layers = {"layers, no-op ones included": slots}
    if any(index >= slots for index in layout.noop_layers):
        fix = f"use indices from 0 to {slots - 1}"
        yield Violation(["noop_layers", layers], "A no-op layer lies past the last layer", fix)
    if layout.num_layer_list and sum(layout.num_layer_list) != slots:
        problem = f"The list adds up to {sum(layout.num_layer_list)}"
        fix = f"make it add up to {slots}, or set {role.section}.num_layer_list=null for an even split"
        yield Violation(["num_layer_list", layers], problem, fix)
    if chunk and slots % (stages * chunk):
        fix = f"add {-slots % (stages * chunk)} to {role.section}.noop_layers and to num_layers, if it is set"
        if slots % stages == 0:
            fix = f"set {role.section}.{CHUNK} to {either(divisors(slots // stages))}"
        problem = f"The layers must be a multiple of PP x chunk size = {stages * chunk}"
        yield Violation([CHUNK, PP, layers], problem, fix)


def attention_heads(role: NamedRole, shape: Shape) -> Violations:
    if shape.kv_heads and shape.heads % shape.kv_heads:
        heads = {"num_attention_heads": shape.heads, "num_query_groups": shape.kv_heads}
        fix = f"set num_query_groups to {either(divisors(shape.heads))}"
        yield Violation([heads], "Each KV head must serve the same number of query heads", fix)
    if shape.attention_sizes().get("kv_channels", 0) % 2:
        problem = "RoPE turns pairs of channels"
        yield Violation([{"kv_channels": shape.head_dim}], problem, "set kv_channels to an even number")
    elif shape.partial_rotary and shape.rotary_dim % 2:
        problem = f"RoPE turns pairs of channels, and partial_rotary_factor gives it {shape.rotary_dim}"
        yield Violation([{"kv_channels": shape.head_dim}], problem, "set kv_channels to a multiple of 8")


def delta_heads(role: NamedRole, shape: Shape) -> Violations:
    if (delta := shape.delta) and delta.value_heads % delta.key_heads:
        heads = {"linear_num_value_heads": delta.value_heads, "linear_num_key_heads": delta.key_heads}
        fix = f"set linear_num_key_heads to {either(divisors(delta.value_heads))}"
        yield Violation([heads], "Each key head must serve the same number of value heads", fix)


def router_groups(role: NamedRole, shape: Shape) -> Violations:
    groups, top_groups = shape.router_groups or 1, shape.top_groups or 1
    sizes = {"num_experts": shape.experts, "moe_router_num_groups": groups}
    if shape.experts % groups:
        fix = f"set moe_router_num_groups to {either(divisors(shape.experts))}"
        yield Violation([sizes], "The groups must hold equally many experts", fix)
    elif top_groups > groups or shape.top_k > shape.experts // groups * top_groups:
        sizes |= {"moe_router_group_topk": top_groups, "moe_router_topk": shape.top_k}
        problem = "The router is asked for more groups or experts than it can reach"
        yield Violation([sizes], problem, "lower moe_router_topk or moe_router_group_topk")


LAYOUT_RULES = rules_in(globals(), NamedRole)
SHAPE_RULES = rules_in(globals(), NamedRole, Shape)
