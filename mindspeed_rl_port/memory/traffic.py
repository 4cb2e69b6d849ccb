"""Which exchanges of every layer leave a node. Gradients and pipeline stages send far less."""

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.families.shape import Shape


def training_across_nodes(role: RoleConfig, shape: Shape, per_node: int) -> list[str]:
    """Each of these groups lies in a run of neighbouring ranks, which begins with its TP ranks."""
    layout = role.layout
    tp, cp = layout.tensor_model_parallel_size, layout.context_parallel_size
    ep = layout.expert_model_parallel_size
    spans = {
        "TP": tp,
        "CP": tp * cp if cp > 1 else 1,
        "experts": tp * ep if shape.experts and ep > 1 else 1,
    }
    return _crossing(spans, layout.num_ranks, per_node)


def rollout_across_nodes(config: Config, per_node: int) -> list[str]:
    settings = config.generate
    spans = {
        "vLLM's TP": settings.infer_tensor_parallel_size,
        "vLLM's experts": settings.ranks_per_engine if settings.infer_expert_parallel_size > 1 else 1,
    }
    return _crossing(spans, config.sampling_devices, per_node)


def _crossing(spans: dict[str, int], ranks: int, per_node: int) -> list[str]:
    return [
        f"{name} over {max(-(-span // per_node), 2)} nodes"
        for name, span in spans.items()
        if ranks > per_node and per_node % span
    ]
