"""Rules about vLLM's layout."""

from math import gcd

from mindspeed_rl_port.config.expert_map import MAKE_A_MAP, expert_map_at_hand
from mindspeed_rl_port.config.hardware import KNOWN, find_hardware
from mindspeed_rl_port.config.rules.base import Keys, Violation, Violations, divisors, either, rules_in
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families.shape import Shape

TP, EP = "infer_tensor_parallel_size", "infer_expert_parallel_size"


def expects_vllm(config: Config) -> bool:
    """As far as the config alone can tell. The rules run again once the back end is chosen."""
    device = "cpu" if config.run.device == "auto" else config.run.device
    return config.on_policy and config.generate.prefers_vllm(device)


def ranks_fit_rollout(config: Config) -> Violations:
    pool, ranks = config.separate_devices, config.sampling_devices
    if ranks % config.generate.ranks_per_engine:
        keys: Keys = [{f"rl_config.{'rollout' if pool else 'actor'}_resource.num_npus": ranks}, TP, EP]
        holders = "Rollout's devices" if pool else "The actor's ranks"
        fix = f"make {TP} x {EP} equal {either(divisors(ranks))}"
        yield Violation(keys, f"{holders} must hold a whole number of vLLM engines", fix)


def separate_engine_fits_a_node(config: Config) -> Violations:
    hardware = find_hardware(config.run.hardware)
    if (
        config.separate_devices
        and hardware in KNOWN
        and hardware
        and config.generate.ranks_per_engine > hardware.per_node
    ):
        keys: Keys = [{"rl_config.rollout_resource.num_npus": config.separate_devices}, TP, EP, "hardware"]
        fix = f"make {TP} x {EP} at most {hardware.per_node}, or remove rl_config.rollout_resource"
        yield Violation(keys, "On separate devices a vLLM engine must lie on one node", fix)


def rollout_pipeline(config: Config) -> Violations:
    if config.generate.infer_pipeline_parallel_size > 1:
        fix = f"set it to 1, and raise generate_config.{TP} or {EP} until the model fits"
        yield Violation(["infer_pipeline_parallel_size"], "Rollout has no pipeline parallelism", fix)


def experts_stay_in_place(config: Config) -> Violations:
    if config.generate.eplb_token_collects:
        folder = config.generate.eplb_token_save_path
        yield Violation(
            ["eplb_token_collects"],
            "vLLM would move experts by their load, and later weight syncs would fill the wrong slots",
            f"set it to false. generate_config.expert_counts_path={folder} counts each expert's tokens and "
            f"moves nothing. Then {MAKE_A_MAP}, and give it as generate_config.expert_map_path",
        )


def expert_balancing(config: Config) -> Violations:
    generate = config.generate
    named = [key for key in ("expert_map_path", "expert_counts_path") if getattr(generate, key)]
    if generate.expert_map_path and generate.expert_counts_path:
        problem = "Under a map, vllm-ascend reports the slots that tokens go to, and not their experts"
        fix = "count in one run, and give the map to the next with generate_config.expert_counts_path=null"
        yield Violation(named, problem, fix)
    if generate.expert_counts_path and not generate.enforce_eager:
        keys: Keys = ["expert_counts_path", "enforce_eager"]
        problem = "Tokens that run in a device graph cannot be counted"
        yield Violation(keys, problem, "set generate_config.enforce_eager=true")
    if generate.expert_counts_path and config.separate_devices:
        keys = ["expert_counts_path", {"rl_config.rollout_resource.num_npus": config.separate_devices}]
        fix = "count in a run without rl_config.rollout_resource. Its map then works with one"
        yield Violation(keys, "Tokens are counted only in the actor's processes", fix)
    if named and not (generate.spreads_experts and generate.ranks_per_engine > 1):
        keys = [*named, "enable_expert_parallel", TP, EP]
        problem = "Balancing experts needs them spread over several ranks"
        yield Violation(keys, problem, f"set generate_config.{EP} above 1")


def sizes_divide_by_rollout_tp(config: Config, shape: Shape) -> Violations:
    expert_ffn = gcd(shape.shared_ffn, 0 if config.generate.spreads_experts else shape.expert_ffn)
    sizes = {"num_attention_heads": shape.heads, "FFN size": shape.dense_ffn, "expert FFN size": expert_ffn}
    sizes["linear_num_key_heads"] = shape.delta.key_heads if shape.delta else 0
    dividing = divisors(gcd(*sizes.values()))
    # Unlike Megatron, vLLM repeats KV heads when there are fewer of them than ranks.
    fitting = [tp for tp in dividing if shape.kv_heads % tp == 0 or tp % shape.kv_heads == 0]
    if shape.heads and config.generate.infer_tensor_parallel_size not in fitting:
        shown = {name: size for name, size in sizes.items() if size} | {"KV heads": shape.kv_heads}
        problem = "vLLM's tensor parallelism must cut these sizes evenly"
        fix = f"set generate_config.{TP} to {either(fitting)}"
        yield Violation([TP, shown], problem, fix)


def vllm_runs_the_model(config: Config, shape: Shape) -> Violations:
    ranks = config.generate.ranks_per_engine if config.separate_devices else config.actor.layout.num_ranks
    for problem in shape.vllm_problems(ranks):
        keys: Keys = [{"generate_config.backend": "vllm"}]
        fix = "set generate_config.backend=builtin"
        yield Violation(keys, f"vLLM cannot run a {shape.model_type} model with {problem}", fix)


def vllm_on_a_cpu(config: Config, shape: Shape) -> Violations:
    if config.run.device == "cpu" and shape.is_wrong_in_cpu_vllm():
        problem = "On a CPU, vLLM gives wrong log-probs for latent attention whose RoPE is not scaled"
        yield Violation([{"generate_config.backend": "vllm"}], problem, "set generate_config.backend=builtin")


def experts_fill_rollout(config: Config, shape: Shape) -> Violations:
    generate, ranks = config.generate, config.generate.ranks_per_engine
    if generate.spreads_experts and not shape.experts:
        fix = f"set generate_config.{EP}=1 and generate_config.enable_expert_parallel=false"
        yield Violation([EP, "enable_expert_parallel"], "The model has no experts", fix)
    elif generate.spreads_experts and not generate.expert_map_path and shape.experts % ranks:
        problem = "Each rank of a vLLM engine holds the same number of whole experts"
        fix = f"make {TP} x {EP} equal {either(divisors(shape.experts))}"
        yield Violation([TP, EP, {"num_experts": shape.experts}], problem, fix)


def expert_map_fits(config: Config, shape: Shape) -> Violations:
    found = expert_map_at_hand(config.generate)
    ranks, layers = config.generate.ranks_per_engine, shape.layers - shape.dense_layers
    if found and found.ranks != ranks:
        problem = f"The map places experts on {found.ranks} devices, and a vLLM engine has {ranks}"
        fix = f"make {TP} x {EP} equal {found.ranks}, or make the map again with --num_gpus {ranks}"
        yield Violation(["expert_map_path", TP, EP], problem, fix)
    if found and (len(found.layers), found.experts) != (layers, shape.experts):
        yield Violation(
            ["expert_map_path"],
            f"The map has {len(found.layers)} layers of {found.experts} experts, "
            f"and the model has {layers} layers of {shape.experts}",
            f"count this model's tokens with generate_config.expert_counts_path, and {MAKE_A_MAP}",
        )


VLLM_RULES = rules_in(globals(), Config)
VLLM_SHAPE_RULES = rules_in(globals(), Config, Shape)
