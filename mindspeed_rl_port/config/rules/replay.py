"""Rules about routing replay."""

from mindspeed_rl_port.config.rules.base import Keys, Violation, Violations
from mindspeed_rl_port.config.rules.rollout import EP, TP
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families.shape import Shape

KEY = "routing_replay"


def replay_needs_experts(config: Config, shape: Shape) -> Violations:
    if config.on_policy and config.rl.routing_replay and shape.dense_layers == shape.layers:
        yield Violation([KEY], "The model has no experts", f"set rl_config.{KEY}=false")


def vllm_returns_routes(config: Config) -> Violations:
    generate = config.generate
    if not config.rl.routing_replay:
        return
    if generate.infer_tensor_parallel_size > 1 and not config.separate_devices:
        keys: Keys = [KEY, TP, EP]
        problem = "In the actor's processes, only the first of vLLM's tensor-parallel ranks gets the routes"
        fix = (
            f"set generate_config.{TP}=1 and {EP}={generate.ranks_per_engine}, "
            "or give rollout devices of its own with rl_config.rollout_resource.num_npus"
        )
        yield Violation(keys, problem, fix)
    if not generate.enable_prefix_caching:
        problem = "vLLM keeps routes by the blocks of its prefix cache"
        yield Violation(
            [KEY, "enable_prefix_caching"], problem, "set generate_config.enable_prefix_caching=true"
        )
    if generate.expert_map_path:
        problem = "Under a map, vllm-ascend reports the slots that tokens go to, and not their experts"
        yield Violation([KEY, "expert_map_path"], problem, "remove generate_config.expert_map_path")
    if generate.expert_counts_path:
        problem = "A router of vLLM reports to one listener, and counting would take the routes' place"
        yield Violation([KEY, "expert_counts_path"], problem, f"count in a run without rl_config.{KEY}")
