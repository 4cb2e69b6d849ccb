"""HCCL_BUFFSIZE: the MiB that each of a rank's communicators takes, twice, on Ascend."""

import os
from math import ceil

from mindspeed_rl_port.config.expert_map import expert_map_at_hand
from mindspeed_rl_port.config.hardware import A2, find_hardware
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families.shape import Shape

VARIABLE, DEFAULT_MIB = "HCCL_BUFFSIZE", 200
VLLM_SEQUENCES = 256  # vLLM's max_num_seqs on a device of 64 GiB
_MOST_DISPATCHED_TOKENS = 512


def hccl_buffer_mib(config: Config, shape: Shape) -> int:
    """On the actor's ranks: what the user asks for, unless vLLM needs more."""
    requested, needed = requested_buffer_mib(config), dispatch_buffer_mib(config, shape)
    # The formulas are the operator's lower bounds, so a size of our own choice leaves some room.
    return requested if requested >= needed else _round_up(needed + 1, 16)


def requested_buffer_mib(config: Config) -> int:
    text = runtime_environment(config)[0].get(VARIABLE) or os.environ.get(VARIABLE) or str(DEFAULT_MIB)
    if not text.strip().isdecimal() or int(text) < 1:
        raise UserError(f"{VARIABLE}={text} should be a whole number of MiB, such as {DEFAULT_MIB}.")
    return int(text)


def dispatch_buffer_mib(config: Config, shape: Shape) -> int:
    """What vllm-ascend needs to send decoded tokens to their experts, or 0 where it does that another way.

    The formulas are in the manual of torch_npu.npu_moe_distribute_dispatch_v2. An A3 needs the most.
    """
    settings = config.generate
    ranks = settings.ranks_per_engine
    if not (config.may_use_vllm and shape.experts and settings.spreads_experts and ranks > 1):
        return 0
    expert_map = expert_map_at_hand(settings)
    slots = expert_map.slots if expert_map else shape.experts
    sequences = settings.max_num_seqs or VLLM_SEQUENCES
    tokens = min(ceil(sequences / settings.infer_tensor_parallel_size), _MOST_DISPATCHED_TOKENS)
    row = 2 * shape.hidden
    if find_hardware(config.run.hardware) != A2:
        sent, returned = _round_up(_round_up(row, 32) + 64, 512), _round_up(row, 512)
        one_way = tokens * (slots * sent + shape.top_k * returned)
    elif ranks >= 16 and shape.experts // ranks <= 24:
        one_way = tokens * min(slots, ranks * shape.top_k) * row + 2 * 2**20
    else:
        return 0
    return ceil(2 * one_way / 2**20)


def hccl_notices(config: Config, shape: Shape, device: str) -> list[str]:
    if device != "npu" or (used := hccl_buffer_mib(config, shape)) == requested_buffer_mib(config):
        return []
    name = "rl_config.hccl_buffersize" if config.rl.hccl_buffersize else VARIABLE
    return [
        f"{name} is raised from {requested_buffer_mib(config)} to {used} MiB on the actor's ranks, "
        f"since vLLM needs {dispatch_buffer_mib(config, shape)} to send tokens to their experts. "
        "A lower generate_config.max_num_seqs needs less."
    ]


def _round_up(size: int, step: int) -> int:
    return ceil(size / step) * step
