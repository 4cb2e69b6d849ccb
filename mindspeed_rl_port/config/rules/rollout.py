"""Rules about vLLM's layout, and about the profiler."""

from typing import Any

from mindspeed_rl_port.config.expert_map import MAKE_A_MAP, expert_map_at_hand
from mindspeed_rl_port.config.rules.violation import NamedRole, Violation, Violations, divisors, either
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families.shape import Shape

TP, EP = "infer_tensor_parallel_size", "infer_expert_parallel_size"


def expects_vllm(config: Config) -> bool:
    """As far as the config alone can tell. The rules run again once the back end is chosen."""
    device = "cpu" if config.run.device == "auto" else config.run.device
    return config.on_policy and config.generate.prefers_vllm(device)


def _keys(config: Config, *names: str) -> dict[str, Any]:
    return {f"generate_config.{name}": getattr(config.generate, name) for name in names}


def ranks_fit_rollout(config: Config) -> Violations:
    if config.actor.layout.num_ranks % config.generate.ranks_per_engine:
        yield Violation(
            NamedRole("actor", config.actor).keys("num_ranks") | _keys(config, TP, EP),
            "The actor's ranks must hold a whole number of vLLM engines",
            f"make {TP} x {EP} equal {either(divisors(config.actor.layout.num_ranks))}",
        )


def rollout_pipeline(config: Config) -> Violations:
    if config.generate.infer_pipeline_parallel_size > 1:
        yield Violation(
            _keys(config, "infer_pipeline_parallel_size"),
            "Rollout has no pipeline parallelism",
            f"set it to 1, and raise generate_config.{TP} or {EP} until the model fits",
        )


def experts_stay_in_place(config: Config) -> Violations:
    if config.generate.eplb_token_collects:
        folder = config.generate.eplb_token_save_path
        yield Violation(
            _keys(config, "eplb_token_collects"),
            "vLLM would move experts by their load, and later weight syncs would fill the wrong slots",
            f"set it to false. generate_config.expert_counts_path={folder} counts each expert's tokens and "
            f"moves nothing. Then {MAKE_A_MAP}, and give it as generate_config.expert_map_path",
        )


def expert_balancing(config: Config) -> Violations:
    generate = config.generate
    if generate.expert_map_path and generate.expert_counts_path:
        yield Violation(
            _keys(config, "expert_map_path", "expert_counts_path"),
            "Under a map, vllm-ascend reports the slots that tokens go to, and not their experts",
            "count in one run, and give the map to the next with generate_config.expert_counts_path=null",
        )
    if generate.expert_counts_path and not generate.enforce_eager:
        yield Violation(
            _keys(config, "expert_counts_path", "enforce_eager"),
            "Tokens that run in a device graph cannot be counted",
            "set generate_config.enforce_eager=true",
        )
    named = [key for key in ("expert_map_path", "expert_counts_path") if getattr(generate, key)]
    if named and not (generate.spreads_experts and generate.ranks_per_engine > 1):
        yield Violation(
            _keys(config, *named, "enable_expert_parallel", TP, EP),
            "Balancing experts needs them spread over several ranks",
            f"set generate_config.{EP} above 1",
        )


def expert_map_fits(config: Config, shape: Shape) -> Violations:
    found = expert_map_at_hand(config.generate)
    if found is None:
        return
    keys, ranks = _keys(config, "expert_map_path"), config.generate.ranks_per_engine
    if found.ranks != ranks:
        yield Violation(
            keys | _keys(config, TP, EP),
            f"The map places experts on {found.ranks} devices, and a vLLM engine has {ranks}",
            f"make {TP} x {EP} equal {found.ranks}, or make the map again with --num_gpus {ranks}",
        )
    layers = shape.layers - shape.dense_layers
    if (len(found.layers), found.experts) != (layers, shape.experts):
        yield Violation(
            keys,
            f"The map has {len(found.layers)} layers of {found.experts} experts, "
            f"and the model has {layers} layers of {shape.experts}",
            f"count this model's tokens with generate_config.expert_counts_path, and {MAKE_A_MAP}",
        )


def sizes_divide_by_rollout_tp(config: Config, shape: Shape) -> Violations:
    expert_ffn = shape.expert_ffn * (shape.shared_experts if config.generate.spreads_experts else 1)
    sizes = {"num_attention_heads": shape.heads, "FFN size": shape.dense_ffn, "expert FFN size": expert_ffn}
    # Unlike Megatron, vLLM repeats KV heads when there are fewer of them than ranks.
    fitting = [
        size
        for size in divisors(shape.heads)
        if not any(whole % size for whole in sizes.values())
        and max(size, shape.kv_heads) % min(size, shape.kv_heads) == 0
    ]
    if shape.heads and config.generate.infer_tensor_parallel_size not in fitting:
        yield Violation(
            _keys(config, TP) | {name: n for name, n in sizes.items() if n} | {"KV heads": shape.kv_heads},
            "vLLM's tensor parallelism must cut these sizes evenly",
            f"set generate_config.{TP} to {either(fitting)}",
        )


def experts_fill_rollout(config: Config, shape: Shape) -> Violations:
    generate = config.generate
    if generate.spreads_experts and not shape.experts:
        fix = f"set generate_config.{EP}=1 and generate_config.enable_expert_parallel=false"
        yield Violation(_keys(config, EP, "enable_expert_parallel"), "The model has no experts", fix)
    elif (
        generate.spreads_experts
        and not generate.expert_map_path
        and shape.experts % generate.ranks_per_engine
    ):
        yield Violation(
            _keys(config, TP, EP) | {"num_experts": shape.experts},
            "Each rank of a vLLM engine holds the same number of whole experts",
            f"make {TP} x {EP} equal {either(divisors(shape.experts))}",
        )


def profile_is_not_empty(config: Config) -> Violations:
    settings, prefix = config.profiler.integrated, "profiler_config.integrated."
    if not settings.profile:
        return
    start, end = settings.profile_step_start, settings.profile_step_end
    if 0 <= end <= start:
        keys = {f"{prefix}profile_step_start": start, f"{prefix}profile_step_end": end}
        yield Violation(keys, "The last step is excluded", f"set {prefix}profile_step_end={start + 1}")
    ranks = max(role.layout.num_ranks for role in config.roles.values())
    if settings.profile_ranks != "all" and max(settings.profile_ranks) >= ranks:
        keys_given = {f"{prefix}profile_ranks": settings.profile_ranks}
        yield Violation(keys_given, f"The ranks go from 0 to {ranks - 1}", "list some of those, or `all`")


VLLM_RULES = (ranks_fit_rollout, rollout_pipeline, experts_stay_in_place, expert_balancing)
VLLM_SHAPE_RULES = (sizes_divide_by_rollout_tp, experts_fill_rollout, expert_map_fits)
PROFILER_RULES = (profile_is_not_empty,)
