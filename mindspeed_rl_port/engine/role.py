"""The controller's handle on each model. Ranks, micro-batches and their order stay behind these verbs."""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from transformers import PreTrainedConfig

from mindspeed_rl_port.algorithms.tokens import Loss
from mindspeed_rl_port.cluster.group import WorkerGroup
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.cluster.ray_session import rank_needs
from mindspeed_rl_port.config.groups import layout_of, parallel_sizes
from mindspeed_rl_port.config.schema.config import BatchKind, Config
from mindspeed_rl_port.engine.worker import RankInfo, Worker
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.packing.planner import OverBudgetError, Plan, Planner
from mindspeed_rl_port.packing.routes import without_routes
from mindspeed_rl_port.packing.sample import Floats, Sample
from mindspeed_rl_port.packing.sharing import with_sharing
from mindspeed_rl_port.rollout.handle import WeightStream
from mindspeed_rl_port.weights.source import WeightSource

_TOKEN_COUNTS = ("tokens/useful", "tokens/computed")
MOST_SKIPPED_UPDATES = 3
# A CPU gains no speed from more tokens in a micro-batch, unless fewer would repeat prompts often.
CPU_BUDGET, CPU_SAMPLES_PER_PROMPT = 1024, 4


class Role:
    def __init__(
        self, name: str, config: Config, architecture: PreTrainedConfig, group: WorkerGroup, device: str
    ) -> None:
        self.name, self.architecture, self.group = name, architecture, group
        self.settings = config.roles[name]
        self._config, self._device = config, device
        self.steps = 0  # that its optimizer has taken
        self._skipped_in_a_row = 0
        self._rank_infos: list[RankInfo] = group.call_all("rank_info")
        sizes = parallel_sizes(self.settings, architecture.num_hidden_layers)
        interleaved = sizes["virtual_pipeline_model_parallel_size"]
        self._planner = Planner(
            ranks=self.settings.layout.data_parallel_size,
            count_multiple=self.settings.layout.pipeline_model_parallel_size if interleaved else 1,
            whole_groups=config.algorithm == "dpo",
            # Per token, a layer's linears cost 2 * (4h + 3 * ffn) * h, and each key attended to costs 4h.
            attention_span=2 * architecture.hidden_size + 1.5 * shape_of(architecture.to_dict()).stated_ffn,
        )

    def infer(self, samples: Sequence[Sample]) -> list[Floats]:
        """Each sample's log-probs or values, in the caller's order."""
        bare, plan = self._plan([replace(sample, targets={}) for sample in samples], f"{self.name}_forward")
        outputs: dict[int, Floats] = {}
        for replica, result in self._call("infer", bare, plan).items():
            outputs.update(zip(chain(*plan[replica]), result, strict=True))
        return [outputs[index] for index in range(len(samples))]

    def backward(self, samples: Sequence[Sample], loss: Loss) -> dict[str, float]:
        """Computes the gradient of one mini-batch, and returns the loss's terms."""
        kind = "update" if self.name == "actor" else f"{self.name}_update"
        samples, plan = self._plan(samples, kind)
        total_tokens = sum(length - 1 for sample in samples for length in sample.branch_lengths)
        totals: Counter[str] = Counter()
        for replica, result in self._call("backward", samples, plan, loss, total_tokens).items():
            totals.update(result | {f"{name}/dp{replica}": result[name] for name in _TOKEN_COUNTS})
        return {f"{self.name}/loss" if name == "loss" else name: value for name, value in totals.items()}

    def step(self, lr: float) -> dict[str, float]:
        self.steps += 1  # first, since a step that fails may have changed weights
        norm = self.group.call_all("step", self.name, lr)[0]
        self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
        self.steps -= not math.isfinite(norm)
        if self._skipped_in_a_row >= MOST_SKIPPED_UPDATES:
            raise RunError(
                f"The {self.name}'s gradient was not finite in {self._skipped_in_a_row} updates in a row. "
                "None of them changed a weight. Check the rewards and any loss of your own, or lower lr and "
                "resume with megatron_training.resume=allow_changes."
            )
        return {f"{self.name}/grad_norm": norm, f"{self.name}/lr": lr}

    def weights(self) -> WeightStream:
        return WeightStream(self.group, self.name)

    def apply(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Runs function(engine, *args) on every rank."""
        return self.group.call_all("apply", self.name, function, *args)

    def update(self, samples: Sequence[Sample], loss: Loss, lr: float) -> dict[str, float]:
        return self.backward(samples, loss) | self.step(lr)

    def _plan(self, samples: Sequence[Sample], kind: BatchKind) -> tuple[Sequence[Sample], Plan]:
        """The samples with what they share, and their places."""
        rl, key = self._config.rl, self._config.budget_key(kind)
        if self.name != "actor":  # the sampler's routes are the actor's. Another model chooses its own
            samples = list(map(without_routes, samples))
        samples = with_sharing(samples) if rl.share_prompt else samples
        longest = max(max(sample.branch_lengths) for sample in samples)
        preferred = _cpu_budget(samples, longest) if self._device == "cpu" else None
        limits = self._config.batch_limits(kind, preferred)
        # A reward model's samples end in a placeholder, which is never computed.
        max_tokens = (limits.max_tokens or math.inf) + (self.name == "reward")
        planner = replace(
            self._planner,
            max_tokens=max_tokens,
            max_rows=limits.max_sequences or math.inf,
            padded_length=longest if limits.max_tokens and not rl.use_remove_padding else 0,
        )
        try:
            return samples, planner.plan(samples)
        except OverBudgetError as error:
            if getattr(rl, key):
                raise RunError(
                    f"An episode takes {error.tokens:,} tokens with all its branches, and must fit in one "
                    f"micro-batch. Raise rl_config.{key} from {limits.max_tokens} to {error.tokens} or more, "
                    "or remove it, so that the budget follows the largest episode. Then resume."
                ) from None
            return samples, replace(planner, max_tokens=error.tokens).plan(samples)

    def _call(self, method: str, samples: Sequence[Sample], plan: Plan, *args: Any) -> dict[int, Any]:
        """Sends each rank its replica's micro-batches. Returns one result for each replica."""
        shares = [[[samples[index] for index in batch] for batch in batches] for batches in plan]
        ranks = self._rank_infos
        results = self.group.call(method, [(self.name, shares[rank.data_rank], *args) for rank in ranks])
        return {rank.data_rank: result for rank, result in zip(ranks, results, strict=True) if rank.reports}


def _cpu_budget(samples: Sequence[Sample], longest: int) -> int:
    together = min(max(Counter(sample.group for sample in samples).values()), CPU_SAMPLES_PER_PROMPT)
    prefix = max((path[-1].end for sample in samples for path in sample.shared if path), default=0)
    return max(CPU_BUDGET, together * longest, CPU_SAMPLES_PER_PROMPT * prefix)


def start_roles(
    config: Config, sources: Mapping[str, WeightSource], cluster: Cluster, worker: type[Worker] = Worker
) -> dict[str, Role]:
    """Megatron's parallel state belongs to a process, so each layout gets a group of its own."""
    together: dict[object, dict[str, WeightSource]] = {}
    for name, source in sources.items():
        layout = layout_of(config.roles[name], source.config.num_hidden_layers)
        place = layout if config.rl.use_integrated_worker else config.engine_of(name)
        together.setdefault(place, {})[name] = source

    cluster.needs = rank_needs(config, cluster.device)
    roles: dict[str, Role] = {}
    for members in together.values():
        host = roles["actor"].group if roles and config.rl.use_integrated_worker else None
        first, factory = next(iter(members)), partial(worker, config, members, cluster.device)
        ranks = config.roles[first].layout.num_ranks
        group = cluster.start(factory, ranks, host, name=first if roles else "")
        for name, source in members.items():
            roles[name] = Role(name, config, source.config, group, cluster.device)
    return roles


def worker_groups(roles: Mapping[str, Role]) -> list[WorkerGroup]:
    return list(dict.fromkeys(role.group for role in roles.values()))


def with_outputs(
    samples: Sequence[Sample], name: str, role: Role, skipped: Container[int] = ()
) -> list[Sample]:
    """The samples with a role's outputs added as the target `name`, except at the places `skipped`."""
    places = [place for place in range(len(samples)) if place not in skipped]
    outputs = dict(zip(places, role.infer([samples[place] for place in places]), strict=True))
    return [s.with_targets(**{name: outputs[i]}) if i in outputs else s for i, s in enumerate(samples)]
