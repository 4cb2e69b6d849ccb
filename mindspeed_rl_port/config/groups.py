"""The groups of ranks that a role communicates in. Each is checked at start-up, and each takes memory."""

from operator import attrgetter

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.config.shape import Shape

# Roles on one device share a process, and so its groups, if they are alike in these.
layout_of = attrgetter(
    "layout.num_ranks",
    "layout.tensor_model_parallel_size",
    "layout.pipeline_model_parallel_size",
    "layout.num_layers_per_virtual_pipeline_stage",
    "layout.ulysses_size",
    "layout.ring_size",
    "layout.expert_model_parallel_size",
    "layout.moe_tp_extend_ep",
)


def groups_in_use(config: Config, name: str, shape: Shape) -> dict[str, int]:
    """Their sizes, for those of more than one rank."""
    role, trained = config.roles[name], name in config.trained_roles
    tensor, stages = role.layout.tensor_model_parallel_size, role.layout.pipeline_model_parallel_size
    tensor_and_expert = tensor * role.layout.expert_model_parallel_size
    expert_tensor = 1 if role.layout.moe_tp_extend_ep else tensor
    sizes = {
        "world": role.layout.num_ranks,
        "tensor-parallel": tensor,
        "pipeline": stages,
        "context-parallel": role.layout.context_parallel_size,
        "Ulysses": role.layout.ulysses_size,
        "ring": role.layout.ring_size,
        "tied-embedding": min(stages, 2) if shape.tied and ROLES[name].head == "language" else 1,
    }
    if shape.experts:
        sizes["expert-parallel"] = tensor_and_expert // expert_tensor
        sizes["expert tensor-parallel"] = expert_tensor
        sizes["token-count"] = tensor_and_expert
    if trained:
        sizes["gradient"] = role.layout.num_ranks // (tensor * stages)
        if role.optimizer.use_distributed_optimizer:
            sizes["sharded gradient-norm"] = role.layout.num_ranks
        else:
            sizes["gradient-norm"] = tensor * stages
    if trained and shape.experts:
        sizes["expert gradient"] = role.layout.num_ranks // (tensor_and_expert * stages)
        if not role.optimizer.use_distributed_optimizer:
            sizes["expert gradient-norm"] = tensor_and_expert * stages
        if role.moe_aux_loss_coeff:
            sizes["balance-loss"] = tensor * role.layout.context_parallel_size
    return {group: size for group, size in sizes.items() if size > 1}
