"""Which of the actor's ranks keep an expert in their part of a vLLM engine."""

import re
from collections import defaultdict

from mindspeed_rl_port.config.expert_map import read_expert_map
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families.shape import Shape

_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.")


class KeptExperts:
    """An engine is a run of neighbouring ranks, which hold equal runs of the experts, or those of a map."""

    def __init__(self, config: Config, shape: Shape) -> None:
        settings, self._ranks = config.generate, config.actor.layout.num_ranks
        self._per_engine = ranks = settings.ranks_per_engine
        self._places: dict[tuple[int, int], list[int]] = defaultdict(list)  # by layer and expert
        if not settings.spreads_experts or ranks == 1:
            return
        layers = [layer for layer, is_dense in enumerate(shape.is_dense) if not is_dense]
        share = shape.experts // ranks
        placement = [[list(range(place * share, (place + 1) * share)) for place in range(ranks)]] * len(
            layers
        )
        if settings.expert_map_path:
            placement = read_expert_map(settings.expert_map_path).layers
        for layer, by_place in zip(layers, placement, strict=True):
            for place, experts in enumerate(by_place):
                for expert in experts:
                    self._places[layer, expert].append(place)

    def receivers(self, name: str) -> list[int] | None:
        """The ranks that need this tensor, or None if all do."""
        if not (self._places and (expert := _EXPERT.match(name))):
            return None
        places = self._places[int(expert[1]), int(expert[2])]
        return [first + place for first in range(0, self._ranks, self._per_engine) for place in places]
