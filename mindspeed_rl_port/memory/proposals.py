"""Search for overrides that make a run fit its hardware."""

from collections.abc import Iterator, Mapping
from itertools import islice, product
from math import log2
from typing import Any, NamedTuple

from mindspeed_rl_port.config.layout_rules import CHUNK, CP, EP, LAYOUT_RULES, PP, SHAPE_RULES, TP
from mindspeed_rl_port.config.rollout_rules import VLLM_RULES, VLLM_SHAPE_RULES
from mindspeed_rl_port.config.schema import ROLE_RESOURCES, Config
from mindspeed_rl_port.config.sections import show
from mindspeed_rl_port.config.shape import Shape
from mindspeed_rl_port.config.violation import Role, divisors
from mindspeed_rl_port.memory.hardware import Hardware
from mindspeed_rl_port.memory.phases import Estimate, device_count, estimate
from mindspeed_rl_port.memory.sampler import sampler_memory

Keys = dict[str, Any]
MOST_RANKS = 4096
_OFFLOAD = {f"offload_train_{part}": True for part in ("param", "grad", "optimizer")}
_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
# Ways to save memory, each with what it is taken to cost, in the unit of doubling TP.
_SAVINGS: tuple[tuple[float, Keys], ...] = (
    (0, {}),
    (2.5, _RECOMPUTE),
    (3, {"swap_optimizer": True}),
    (5.5, {**_RECOMPUTE, "swap_optimizer": True}),
)


class Proposal(NamedTuple):
    devices: int
    estimate: Estimate
    overrides: list[str]


def propose(
    config: Config, shapes: Mapping[str, Shape], hardware: Hardware, count: int = 3
) -> list[Proposal]:
    """On the run's own devices if that can be done, or else on the first doubling of them that will do."""
    ranks = config.actor.num_ranks
    while ranks <= MOST_RANKS:
        if found := list(islice(_fitting(config, shapes, hardware, ranks), count)):
            return found
        ranks *= 2
    return []


def _fitting(
    config: Config, shapes: Mapping[str, Shape], hardware: Hardware, ranks: int
) -> Iterator[Proposal]:
    rollouts = list(islice(_rollouts(config, shapes["actor"], hardware, ranks), 4))
    shown = set()
    for keys in _layouts(shapes["actor"], hardware, ranks) if rollouts else ():
        sizes = tuple(keys[key] for key in (TP, PP, CP))
        changed = _changed(config, ranks, keys, {})
        if sizes in shown or not all(_is_valid(Role(n, r), shapes[n]) for n, r in changed.roles.items()):
            continue
        for rollout in rollouts:
            changed = _changed(config, ranks, keys, rollout)
            found = estimate(changed, shapes, hardware)
            if found.total("update") > hardware.usable:
                break
            if not found.problems(hardware):
                shown.add(sizes)
                yield Proposal(device_count(changed), found, _overrides(config, ranks, keys, rollout))
                break


def _is_valid(role: Role, shape: Shape) -> bool:
    return not any(any(rule(role)) for rule in LAYOUT_RULES) and not any(
        any(rule(role, shape)) for rule in SHAPE_RULES
    )


def _layouts(shape: Shape, hardware: Hardware, ranks: int) -> list[Keys]:
    """The cheapest first."""
    costed = []
    within_node = [size for size in divisors(ranks) if size <= hardware.per_node]
    for tp, pp, cp in product(within_node, divisors(ranks), within_node):
        if ranks % (tp * pp * cp) or pp > shape.layers:
            continue
        # Wider expert parallelism than this only adds traffic, and narrower only adds memory.
        ep = max(
            size
            for size in divisors(ranks // (tp * pp))
            if (shape.experts or tp) % (tp * size) == 0 or size == 1
        )
        keys = {TP: tp, PP: pp, CP: cp, EP: ep, "num_layer_list": None, CHUNK: None}
        keys |= {"use_distributed_optimizer": True} | ({"sequence_parallel": True} if tp > 1 else {})
        keys |= {"moe_tp_extend_ep": shape.experts % tp == 0} if shape.experts and tp > 1 else {}
        cost = log2(tp) + 1.2 * log2(pp) + 1.4 * log2(cp)
        costed += [(cost + extra, keys | saving) for extra, saving in _SAVINGS]
    return [keys for _, keys in sorted(costed, key=lambda item: item[0])]


def _rollouts(config: Config, shape: Shape, hardware: Hardware, ranks: int) -> Iterator[Keys]:
    """The run's own settings first, then ever wider engines."""
    if not config.on_policy:
        yield {}
        return
    if not sampler_memory(config, shape).is_vllm:
        yield _OFFLOAD
        return
    pairs = product(divisors(hardware.per_node), divisors(ranks) if shape.experts else [1])
    wider = (
        {"infer_tensor_parallel_size": tp, "infer_expert_parallel_size": ep, "gpu_memory_utilization": 0.8}
        for tp, ep in sorted(pairs, key=lambda pair: (pair[0] * pair[1], pair[1]))
    )
    for keys in ({}, *wider):
        changed = _changed(config, ranks, {}, keys)
        sampler = sampler_memory(changed, shape)
        broken = any(any(rule(changed)) for rule in VLLM_RULES) or any(
            any(rule(changed, shape)) for rule in VLLM_SHAPE_RULES
        )
        # A cache for one sample would run, but far too slowly to propose.
        needed = sampler.least + (7 * sampler.sample_cache if keys else 0)
        if not broken and needed <= hardware.size * changed.generate.gpu_memory_utilization:
            yield _OFFLOAD | keys


def _changed(config: Config, ranks: int, keys: Keys, rollout: Keys) -> Config:
    roles = {name: role.model_copy(update=keys | {"num_ranks": ranks}) for name, role in config.roles.items()}
    return config.model_copy(update={**roles, "generate": config.generate.model_copy(update=rollout)})


def _overrides(config: Config, ranks: int, keys: Keys, rollout: Keys) -> list[str]:
    """An override of megatron_training reaches every role."""
    roles = config.roles
    settings = {
        **{f"rl_config.{ROLE_RESOURCES[n]}.num_npus": ranks for n in roles if roles[n].num_ranks != ranks},
        **{
            f"megatron_training.{key}": value
            for key, value in keys.items()
            if any(getattr(role, key) != value for role in roles.values())
        },
        **{
            f"generate_config.{k}": value
            for k, value in rollout.items()
            if getattr(config.generate, k) != value
        },
    }
    return [f"{key}={show(value)}" for key, value in settings.items()]
