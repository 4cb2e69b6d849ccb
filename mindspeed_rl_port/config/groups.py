"""The groups of ranks that a role communicates in. Each is checked at start-up, and each takes memory."""

from operator import attrgetter

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.shape import Shape

# Roles on one device share a process, and so its groups, if they are alike in these.
layout_of = attrgetter(
    "num_ranks",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "num_layers_per_virtual_pipeline_stage",
    "ulysses_size",
    "ring_size",
    "expert_model_parallel_size",
    "moe_tp_extend_ep",
)


def groups_in_use(config: Config, name: str, shape: Shape) -> dict[str, int]:
    """Their sizes, for those of more than one rank."""
    role, trained = config.roles[name], name in config.trained_roles
    tensor, stages = role.tensor_model_parallel_size, role.pipeline_model_parallel_size
    tensor_and_expert = tensor * role.expert_model_parallel_size
    expert_tensor = 1 if role.moe_tp_extend_ep else tensor
    sizes = {
        "world": role.num_ranks,
        "tensor-parallel": tensor,
        "pipeline": stages,
        "context-parallel": role.context_parallel_size,
        "Ulysses": role.ulysses_size,
        "ring": role.ring_size,
        "tied-embedding": min(stages, 2) if shape.tied and name in ("actor", "ref") else 1,
    }
    if shape.experts:
        sizes["expert-parallel"] = tensor_and_expert // expert_tensor
        sizes["expert tensor-parallel"] = expert_tensor
        sizes["token-count"] = tensor_and_expert
    if trained:
        sizes["gradient"] = role.num_ranks // (tensor * stages)
        if role.use_distributed_optimizer:
            sizes["sharded gradient-norm"] = role.num_ranks
        else:
            sizes["gradient-norm"] = tensor * stages
    if trained and shape.experts:
        sizes["expert gradient"] = role.num_ranks // (tensor_and_expert * stages)
        if not role.use_distributed_optimizer:
            sizes["expert gradient-norm"] = tensor_and_expert * stages
        if role.moe_aux_loss_coeff:
            sizes["balance-loss"] = tensor * role.context_parallel_size
    return {group: size for group, size in sizes.items() if size > 1}
