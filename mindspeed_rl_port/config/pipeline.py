"""How a model's layers are cut into pipeline chunks."""

from itertools import accumulate, pairwise

from mindspeed_rl_port.config.schema.role import RoleConfig


def layers_per_chunk(role: RoleConfig, num_layers: int) -> list[int]:
    """The real layers in each chunk, in model order. Chunk i runs on stage i % PP, and may be empty.

    `num_layers` is the real count. The layout keys count no-op layers too, so they cut a list of slots.
    """
    layout = role.layout
    stages, noop = layout.pipeline_model_parallel_size, set(layout.noop_layers)
    slots = num_layers + len(noop)
    if layout.num_layer_list:
        sizes = list(layout.num_layer_list)
    elif chunk := layout.num_layers_per_virtual_pipeline_stage:
        sizes = [chunk] * (slots // chunk)
    else:
        # The last stage also runs the LM head, so it is the last to take a spare layer.
        sizes = [slots // stages + (stage < slots % stages) for stage in range(stages)]
    assert sum(sizes) == slots and len(sizes) % stages == 0, "the rules refuse this layout"
    return [sum(slot not in noop for slot in range(*ends)) for ends in pairwise([0, *accumulate(sizes)])]


def layers_of_chunks(role: RoleConfig, num_layers: int) -> list[range]:
    return [range(*ends) for ends in pairwise([0, *accumulate(layers_per_chunk(role, num_layers))])]
