"""The groups of ranks that a role communicates in. Each is checked at start-up, and each takes memory."""

from typing import Any

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES, RoleConfig
from mindspeed_rl_port.families.shape import Shape


def parallel_sizes(role: RoleConfig, num_layers: int) -> dict[str, Any]:
    """Arguments of Megatron's process-wide parallel state."""
    layout, chunk = role.layout, role.layout.num_layers_per_virtual_pipeline_stage
    tensor, expert = layout.tensor_model_parallel_size, layout.expert_model_parallel_size
    slots = num_layers + len(layout.noop_layers)
    rounds = slots // (chunk * layout.pipeline_model_parallel_size) if chunk else 1
    return {
        "tensor_model_parallel_size": tensor,
        "pipeline_model_parallel_size": layout.pipeline_model_parallel_size,
        "virtual_pipeline_model_parallel_size": rounds if rounds > 1 else None,
        "context_parallel_size": layout.context_parallel_size,
        "hierarchical_context_parallel_sizes": [layout.ulysses_size, layout.ring_size],
        "expert_model_parallel_size": expert * tensor if layout.moe_tp_extend_ep else expert,
        "expert_tensor_parallel_size": 1 if layout.moe_tp_extend_ep else tensor,
    }


def layout_of(role: RoleConfig, num_layers: int) -> tuple[int, str]:
    """Roles on one device share a process, and so its groups, if they are alike in this."""
    return role.layout.num_ranks, str(parallel_sizes(role, num_layers))


def layouts_may_differ(config: Config) -> bool:
    """While the models' depths are unknown. A virtual pipeline's rounds depend on them."""
    roles = config.roles.values()
    chunks = [(role, role.layout.num_layers_per_virtual_pipeline_stage) for role in roles]
    depths = {n and (n, role.load, role.block.num_layers, role.layout.noop_layers) for role, n in chunks}
    return len(depths) > 1 or len({layout_of(role, 0) for role in roles}) > 1


def groups_in_use(config: Config, name: str, shape: Shape) -> set[str]:
    """Those of more than one rank."""
    role, trained = config.roles[name], name in config.trained_roles
    layout, ranks = role.layout, role.layout.num_ranks
    tensor, stages = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    tensor_and_expert = tensor * layout.expert_model_parallel_size
    expert_tensor = 1 if layout.moe_tp_extend_ep else tensor
    sizes = {
        "world": ranks,
        "tensor-parallel": tensor,
        "pipeline": stages,
        "context-parallel": layout.context_parallel_size,
        "Ulysses": layout.ulysses_size,
        "ring": layout.ring_size,
        "tied-embedding": min(stages, 2) if shape.tied and ROLES[name].head == "language" else 1,
    }
    if shape.experts:
        sizes["expert-parallel"] = tensor_and_expert // expert_tensor
        sizes["expert tensor-parallel"] = expert_tensor
        sizes["token-count"] = tensor_and_expert
    if trained:
        sizes["gradient"] = ranks // (tensor * stages)
        if role.optimizer.use_distributed_optimizer:
            sizes["sharded gradient-norm"] = ranks
        else:
            sizes["gradient-norm"] = tensor * stages
    if trained and shape.experts:
        sizes["expert gradient"] = ranks // (tensor_and_expert * stages)
        if not role.optimizer.use_distributed_optimizer:
            sizes["expert gradient-norm"] = tensor_and_expert * stages
        if role.moe_aux_loss_coeff:
            sizes["balance-loss"] = tensor * layout.context_parallel_size
    return {group for group, size in sizes.items() if size > 1}
