"""Search for overrides that make a run fit its hardware."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, product
from math import ceil, lcm, log2
from typing import Any, NamedTuple

from mindspeed_rl_port.config.hardware import Hardware
from mindspeed_rl_port.config.rules.base import NamedRole, Violations, divisors
from mindspeed_rl_port.config.rules.layout import CHUNK, CP, EP, LAYOUT_RULES, PP, SHAPE_RULES, TP
from mindspeed_rl_port.config.rules.rollout import VLLM_RULES, VLLM_SHAPE_RULES
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import ROLES
from mindspeed_rl_port.errors import show
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.memory.estimate import Estimate, estimate, loaded_roles
from mindspeed_rl_port.memory.rollout import RolloutMemory, sampler_memory
from mindspeed_rl_port.memory.traffic import rollout_across_nodes, training_across_nodes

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
_ACROSS_NODES = 3  # for each exchange of every layer that leaves a node, in the same unit
_LARGER_POOL = 12  # for each doubling of rollout's own devices, which is the last resort
# Each decoding step reads all the weights, so a cache for fewer samples than this leaves a device idle.
ENOUGH_SAMPLES = 32


class Proposal(NamedTuple):
    cost: float
    config: Config
    estimate: Estimate
    overrides: list[str]


def propose(
    config: Config, shapes: Mapping[str, Shape], hardware: Hardware, count: int = 3
) -> list[Proposal]:
    """On the run's own devices if that can be done, or else on the first doubling of them that will do."""
    ranks = config.actor.layout.num_ranks
    while ranks <= MOST_RANKS:
        # A few more than are shown, since a cheap layout may leave room only for a slow rollout.
        if found := list(islice(_fitting(config, shapes, hardware, ranks), 2 * count)):
            return sorted(found, key=lambda proposal: proposal.cost)[:count]
        ranks *= 2
    return []


def cached_samples(sampler: RolloutMemory, share: float) -> int:
    """How many of the longest samples a TP group of vLLM holds at once, in `share` bytes a device."""
    return int((share - sampler.weights - sampler.work) // sampler.sample_cache)


def wanted_samples(config: Config) -> int:
    """A cache for more would go unused, or add little."""
    settings = config.generate
    groups = config.sampling_devices / settings.infer_tensor_parallel_size
    share = ceil(config.most_groups_in_flight * config.rl.n_samples_per_prompt / groups)
    return min(ENOUGH_SAMPLES, share, settings.max_num_seqs or share)


def _fitting(
    config: Config, shapes: Mapping[str, Shape], hardware: Hardware, ranks: int
) -> Iterator[Proposal]:
    rollouts = sorted(_rollouts(config, shapes["actor"], hardware, ranks), key=lambda item: item[0])
    shown = set()
    for cost, keys in _layouts(config, shapes["actor"], hardware, ranks) if rollouts else ():
        by_role = {name: _for_role(keys, shapes[name], shapes["actor"], ranks) for name in config.roles}
        changed = trainer = _with_layouts(config, ranks, by_role)
        sizes = tuple(changed.actor.value_of(key) for key in (TP, PP, CP))
        if sizes in shown or not all(_is_valid(NamedRole(n, r), shapes[n]) for n, r in changed.roles.items()):
            continue
        for rollout_cost, rollout in rollouts:
            changed = _with_rollout(trainer, rollout)
            found = estimate(changed, shapes, hardware)
            if found.total("update") > hardware.usable:
                break
            if not found.problems(hardware):
                shown.add(sizes)
                yield Proposal(
                    cost + rollout_cost, changed, found, _overrides(config, changed, by_role, rollout)
                )
                break


def _is_valid(role: NamedRole, shape: Shape) -> bool:
    return _obeys(LAYOUT_RULES, role) and _obeys(SHAPE_RULES, role, shape)


def _obeys(rules: Iterable[Callable[..., Violations]], *subject: Any) -> bool:
    return not any(any(rule(*subject)) for rule in rules)


def _layouts(config: Config, shape: Shape, hardware: Hardware, ranks: int) -> list[tuple[float, Keys]]:
    """With their costs, the cheapest first. The run's own leads, since rollout alone may be at fault."""
    costed: list[tuple[float, Keys]] = [(0, {})] if ranks == config.actor.layout.num_ranks else []
    within_node = [size for size in divisors(ranks) if size <= hardware.per_node]
    for tp, pp, cp in product(within_node, divisors(ranks), within_node):
        if ranks % (tp * pp * cp) or pp > shape.layers:
            continue
        sizes = _expert_sizes(shape, ranks, tp, pp)
        # The widest expert parallelism takes the least memory, and the widest within a node sends less.
        for ep in sorted({max(sizes), max(ep for ep in sizes if tp * ep <= hardware.per_node)}):
            keys = {TP: tp, PP: pp, CP: cp, EP: ep, "num_layer_list": None, CHUNK: None}
            keys |= {"use_distributed_optimizer": True} | ({"sequence_parallel": True} if tp > 1 else {})
            keys |= {"moe_tp_extend_ep": shape.experts % tp == 0} if shape.experts and tp > 1 else {}
            role = config.actor.with_keys(**keys, num_ranks=ranks)
            cost = log2(tp) + 1.2 * log2(pp) + 1.4 * log2(cp)
            cost += _ACROSS_NODES * len(training_across_nodes(role, shape, hardware.per_node))
            costed += [(cost + extra, keys | saving) for extra, saving in _SAVINGS]
    return sorted(costed, key=lambda item: item[0])


def _expert_sizes(shape: Shape, ranks: int, tp: int, pp: int) -> list[int]:
    return [ep for ep in divisors(ranks // (tp * pp)) if (shape.experts or tp) % (tp * ep) == 0] or [1]


def _for_role(keys: Keys, shape: Shape, actor: Shape, ranks: int) -> Keys:
    """A role with other experts than the actor's, as a teacher may be, spreads them as widely as it can."""
    if not keys or shape.experts == actor.experts:
        return keys
    tp = keys[TP]
    whole_experts = tp > 1 and shape.experts > 0 and shape.experts % tp == 0
    return keys | {EP: max(_expert_sizes(shape, ranks, tp, keys[PP])), "moe_tp_extend_ep": whole_experts}


def _rollouts(config: Config, shape: Shape, hardware: Hardware, ranks: int) -> Iterator[tuple[float, Keys]]:
    """The run's own settings and other engines, with their costs. A change has to pay for itself."""
    offload = _OFFLOAD if config.on_policy and not config.separate_devices else {}
    if not config.may_use_vllm:
        yield 0, offload
        return
    own, resized = config.generate, _with_layouts(config, ranks, {name: {} for name in config.roles})
    widest = hardware.per_node if config.separate_devices else ranks
    engines = product(divisors(hardware.per_node), divisors(widest) if shape.experts else [1])
    # Communicators take their buffers beside vLLM's share, which may then have to be smaller.
    utilizations = sorted({own.gpu_memory_utilization, 0.8, 0.75, 0.7}, reverse=True)
    others = (
        {"infer_tensor_parallel_size": tp, "infer_expert_parallel_size": ep, "gpu_memory_utilization": part}
        for (tp, ep), part in product(engines, utilizations)
    )
    for keys in ({}, *others):
        changed = _with_rollout(resized, keys)
        if not (_obeys(VLLM_RULES, changed) and _obeys(VLLM_SHAPE_RULES, changed, shape)):
            continue
        share = hardware.size * changed.generate.gpu_memory_utilization
        if (samples := cached_samples(sampler_memory(changed, shape), share)) < 1:
            continue
        cost = max(log2(wanted_samples(changed) / samples), 0)
        cost += 0.5 * abs(log2(changed.generate.ranks_per_engine / own.ranks_per_engine)) + 0.25 * bool(keys)
        cost += _ACROSS_NODES * len(rollout_across_nodes(changed, hardware.per_node))
        cost += _LARGER_POOL * log2(changed.sampling_devices / resized.sampling_devices)
        yield cost, offload | keys


def _with_layouts(config: Config, ranks: int, by_role: Mapping[str, Keys]) -> Config:
    return config.with_roles(
        **{name: role.with_keys(**by_role[name], num_ranks=ranks) for name, role in config.roles.items()}
    )


def _with_rollout(config: Config, keys: Keys) -> Config:
    """Rollout's own devices grow until they hold whole engines."""
    changed = config.replace(generate=keys)
    if not (config.separate_devices and config.may_use_vllm):
        return changed
    devices = lcm(config.separate_devices, changed.generate.ranks_per_engine)
    return changed.replace(rl={"rollout_resource": {"num_npus": devices}})


def _overrides(config: Config, changed: Config, by_role: Mapping[str, Keys], rollout: Keys) -> list[str]:
    """An override of megatron_training reaches every role, unless the role's own section has one too."""
    roles, keys, ranks = loaded_roles(config), by_role["actor"], changed.actor.layout.num_ranks
    devices = {ROLES[name].resource: ranks for name, role in roles.items() if role.layout.num_ranks != ranks}
    if changed.separate_devices != config.separate_devices:
        devices["rollout_resource"] = changed.separate_devices
    shared = {
        key: keys[key] for key in keys if any(role.value_of(key) != keys[key] for role in roles.values())
    }
    own = {
        f"{ROLES[name].section}.{key}": value
        for name, role in roles.items()
        for key, value in by_role[name].items()
        if value != shared.get(key, role.value_of(key))
    }
    return [
        *(f"rl_config.{resource}.num_npus={count}" for resource, count in devices.items()),
        *(f"megatron_training.{key}={show(value)}" for key, value in shared.items()),
        *(f"{place}={show(value)}" for place, value in own.items()),
        *(f"generate_config.{k}={show(v)}" for k, v in rollout.items() if getattr(config.generate, k) != v),
    ]
