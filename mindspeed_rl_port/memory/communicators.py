"""The buffers that NCCL and HCCL keep on a device, outside torch's allocator."""

from collections import defaultdict
from collections.abc import Mapping
from math import ceil

from mindspeed_rl_port.config.groups import groups_in_use, layout_of
from mindspeed_rl_port.config.hardware import NCCL_MIB, is_ascend
from mindspeed_rl_port.config.hccl import hccl_buffer_mib, requested_buffer_mib
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.memory.rollout import RolloutMemory


def communicator_bytes(config: Config, shapes: Mapping[str, Shape], sampler: RolloutMemory | None) -> float:
    """`shapes` has the roles on the device."""
    if config.run.device == "cpu":
        return 0
    processes: dict[tuple[int, str], set[str]] = defaultdict(set)
    for name, shape in shapes.items():
        processes[layout_of(config.roles[name], shape.layers)] |= groups_in_use(config, name, shape)
    total = 0.0
    if sampler and "actor" in shapes and config.separate_devices:
        engines = config.separate_devices / (config.generate.ranks_per_engine if sampler.is_vllm else 1)
        total = ceil(engines / config.actor.layout.num_ranks) * link_bytes(config)
    elif sampler and "actor" in shapes:
        total = sampler.buffers
    for layout, groups in processes.items():
        if not is_ascend(config.run):
            mib = NCCL_MIB
        elif "actor" in shapes and layout == layout_of(config.actor, shapes["actor"].layers):
            mib = 2 * hccl_buffer_mib(config, shapes["actor"])
        else:
            mib = 2 * requested_buffer_mib(config)
        total += len(groups) * mib * 2**20
    return total


def link_bytes(config: Config) -> int:
    """At each end of the group that carries weights from one of the actor's ranks to a separate sampler."""
    if config.run.device == "cpu":
        return 0
    return (2 * requested_buffer_mib(config) if is_ascend(config.run) else NCCL_MIB) << 20
