"""The memory of a run's fullest device in each phase, and whether that fits."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import ceil
from typing import NamedTuple

from mindspeed_rl_port.config.hardware import CHOICES, GIB, Hardware, find_hardware
from mindspeed_rl_port.config.rules.engine import passes
from mindspeed_rl_port.config.schema.config import BatchKind, Config
from mindspeed_rl_port.config.schema.role import RoleConfig
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.memory.communicators import communicator_bytes, link_bytes
from mindspeed_rl_port.memory.rollout import RolloutMemory, sampler_memory
from mindspeed_rl_port.memory.stage import StageMemory, Workload

Usage = dict[str, float]  # bytes of "param", "grad", "optimizer", "activations", "sampler", "communicators"
PHASES = ("rollout", "sync", "log-probs", "update")


class Estimate(NamedTuple):
    phases: dict[str, Usage]
    host: float  # for each device
    sampler: RolloutMemory | None
    sampler_share: float  # what vLLM may take of the device. 0: the device is not known
    fullest_rank: dict[str, int]  # by phase
    saving: float  # on the host for each device, while a checkpoint is written in the background

    def total(self, phase: str) -> float:
        return sum(self.phases[phase].values())

    @property
    def peak_phase(self) -> str:
        return max(self.phases, key=self.total)

    def problems(self, hardware: Hardware) -> list[str]:
        found = [
            f"{phase} needs {gib(self.total(phase))}"
            for phase in self.phases
            if self.total(phase) > hardware.usable
        ]
        if self.sampler and self.sampler.is_vllm and self.sampler.least > self.sampler_share:
            found.append(
                f"vLLM needs {gib(self.sampler.least)}, and gpu_memory_utilization gives it "
                f"{gib(self.sampler_share)}"
            )
        return found


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB / 10 else f"{size / 2**20:.0f} MiB"


def loaded_roles(config: Config) -> dict[str, RoleConfig]:
    """Those with weights of their own."""
    return {name: role for name, role in config.roles.items() if config.engine_of(name) == name}


def trainer_devices(config: Config) -> int:
    ranks = [role.layout.num_ranks for role in loaded_roles(config).values()]
    return max(ranks) if config.rl.use_integrated_worker else sum(ranks)


def device_count(config: Config) -> int:
    return trainer_devices(config) + config.separate_devices


def estimate(config: Config, shapes: Mapping[str, Shape], hardware: Hardware | None) -> Estimate:
    sampler = sampler_memory(config, shapes["actor"]) if config.on_policy else None
    share = hardware.size * config.generate.gpu_memory_utilization if hardware else 0
    phases: dict[str, Usage] = {}
    host, saving, fullest = 0.0, 0.0, {}
    for rank, stages in _devices(config, shapes):
        device = _Device(config, stages)
        buffers = communicator_bytes(config, {name: shapes[name] for name in stages}, sampler)
        asleep = sampler.asleep if sampler and "actor" in stages else 0
        stays = {"sampler": asleep} if asleep and config.run.device == "cpu" else {}  # it has nowhere to go
        host = max(host, device.host() + (0 if stays else asleep))
        saving = max(saving, config.run.async_save * sum(stage.saved for stage in stages.values()))
        training = ((phase, usage | stays) for phase, usage in device.training())
        for phase, usage in (*training, *device.sampling(sampler, share)):
            usage |= {"communicators": buffers} if buffers else {}
            if sum(usage.values()) > sum(phases.get(phase, {}).values()):
                phases[phase], fullest[phase] = usage, rank
    if sampler and config.separate_devices:
        phases["rollout"], fullest["rollout"] = {"sampler": sampler.taken(share) + sampler.received}, 0
        if buffers := sampler.buffers + link_bytes(config):
            phases["rollout"]["communicators"] = buffers
    in_order = {phase: phases[phase] for phase in PHASES if phase in phases}
    return Estimate(in_order, host, sampler, share, fullest, saving)


def verdict(config: Config, shapes: Mapping[str, Shape], device: str | None = None) -> str:
    """One line. `device` is the kind that a run has found."""
    if device:
        config = config.replace(run={"device": device})
    hardware = find_hardware(config.run.hardware)
    found = estimate(config, shapes, hardware)
    peak = f"about {gib(found.total(found.peak_phase))} a device at the peak ({found.peak_phase})"
    if hardware is None:
        unknown = f" hardware={config.run.hardware} is none of {CHOICES}." if config.run.hardware else ""
        return f"Memory: {peak}.{unknown}"
    room = f"{hardware.name} ({gib(hardware.usable)} usable)"
    if problems := found.problems(hardware):
        return f"Memory: does not fit {room}: {'; '.join(problems)}. `msrl plan` proposes layouts."
    return f"Memory: fits {room}, with {peak}."


def _devices(config: Config, shapes: Mapping[str, Shape]) -> Iterator[tuple[int, dict[str, StageMemory]]]:
    """Each mix of stages that shares a device, and its first rank. A stage is a run of neighbouring ranks."""
    layouts = {name: role.layout for name, role in loaded_roles(config).items()}
    spans = {name: own.num_ranks // own.pipeline_model_parallel_size for name, own in layouts.items()}
    for names in [list(layouts)] if config.rl.use_integrated_worker else [[name] for name in layouts]:
        for rank in sorted({first for n in names for first in range(0, layouts[n].num_ranks, spans[n])}):
            present = [name for name in names if rank < layouts[name].num_ranks]
            yield rank, {n: StageMemory(config, n, shapes[n], rank // spans[n]) for n in present}


def role_of(kind: BatchKind) -> str:
    return "actor" if kind == "update" else kind.partition("_")[0]


def _iteration_prompts(config: Config) -> int:
    filters = config.on_policy and config.rl.filter_groups_enable
    return config.rl.filter_groups_train_batch_size if filters else config.run.global_batch_size


def takes_one_step(config: Config) -> bool:
    return config.rl.epochs == 1 and config.rl.mini_batch_size >= _iteration_prompts(config)


def largest_load(config: Config, kind: BatchKind) -> Workload:
    """Every sample is as long as it may be, and shares no prompt."""
    rl, longest = config.rl, config.max_sample_tokens
    prompts = rl.mini_batch_size if config.on_policy and "update" in kind else _iteration_prompts(config)
    per_prompt = rl.n_samples_per_prompt if config.on_policy else config.sequences_per_row
    samples = ceil(prompts * per_prompt / config.roles[role_of(kind)].layout.data_parallel_size)
    budget, rows = config.batch_limits(kind)
    tokens = min(budget or samples * longest, min(rows or samples, samples) * longest)
    return Workload(tokens, ceil(samples * longest / tokens))


class _Device:
    """Follows engine/worker.py: offloaded parts leave while others work, and return when needed."""

    def __init__(self, config: Config, stages: Mapping[str, StageMemory]) -> None:
        self._config, self._stages = config, stages
        takes_turns = config.on_policy and "actor" in stages and not config.separate_devices
        self._offloaded = config.generate.offloaded if takes_turns else ()
        self._passes = [kind for kind in passes(config) if config.engine_of(role_of(kind)) in stages]

    def training(self) -> Iterator[tuple[str, Usage]]:
        for kind in self._passes:
            name = self._config.engine_of(role_of(kind))
            stage, load = self._stages[name], largest_load(self._config, kind)
            if "update" not in kind:
                yield "log-probs", self._held(name, "param") | {"activations": stage.forward(load)}
                continue
            stays = () if takes_one_step(self._config) else ("optimizer",)  # after the first step
            yield "update", self._held(name, "param", "grad", *stays) | {"activations": stage.backward(load)}
            held = self._held(name, "param", "grad", "optimizer")
            yield "update", held | {"optimizer": held.get("optimizer", 0) + stage.step()}

    def sampling(self, sampler: RolloutMemory | None, share: float) -> Iterator[tuple[str, Usage]]:
        if sampler is None or "actor" not in self._stages:
            return
        if self._config.separate_devices:
            yield "sync", self._held("actor", "param") | {"sampler": sampler.buckets}
            return
        yield "rollout", self._held("actor") | {"sampler": sampler.taken(share)}
        yield "sync", self._held("actor", "param") | {"sampler": sampler.weights + sampler.buckets}

    def host(self) -> float:
        """An offloaded gradient is dropped, not copied."""
        stages, copied = self._stages.values(), set(self._offloaded) - {"grad"}
        offloaded = sum(s.swapped_state + sum(s.state.get(part, 0) for part in copied) for s in stages)
        updates = [kind for kind in self._passes if "update" in kind]
        swapped = (
            self._stages[role_of(k)].swapped_activations(largest_load(self._config, k)) for k in updates
        )
        # torch rounds pinned memory up to a power of two. Offloaded state avoids that; activations do not.
        return offloaded + max(swapped, default=0) * (1 if self._config.run.device == "cpu" else 2)

    def _held(self, working: str, *fetched: str) -> Usage:
        """The roles' state that is never offloaded, and the parts that the working role has fetched."""
        held: Counter[str] = Counter()
        for name, stage in self._stages.items():
            for part, size in stage.state.items():
                if part not in self._offloaded or (name == working and part in fetched):
                    held[part] += round(size)
        return dict(held)
