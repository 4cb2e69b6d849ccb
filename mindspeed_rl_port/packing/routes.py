"""The experts that a sampler chose, on their way from a turn to the trainer's routers.

Routes are [position, layer with experts, choice], with each position's experts in rising order. A sequence
has a row for every token but its last, which is never an input.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindspeed_rl_port.packing.sample import Ints, Sample, common_length

ROUTES = "routes"  # among a sample's inputs


def as_routes(chosen: NDArray[Any], experts: int) -> Ints:
    """In the smallest type, and sorted, so that the same experts are the same bytes."""
    return np.sort(chosen.astype(np.uint8 if experts <= 256 else np.int16), axis=-1)


@dataclass(frozen=True, eq=False)
class Routes:
    """A turn's. Each turn of an episode repeats the one before, so it holds only the rows that are new."""

    own: Ints
    earlier: "Routes | None" = None
    kept: int = 0  # the first rows, which `earlier` holds

    def whole(self) -> Ints:
        parts, holder = [self.own], self
        end = self.kept
        while end and holder.earlier:
            holder = holder.earlier
            parts.append(holder.own[: max(end - holder.kept, 0)])
            end = min(end, holder.kept)
        return np.concatenate(parts[::-1])

    def after(self, earlier: "Routes | None") -> "Routes":
        """The same rows, without a second copy of those that `earlier` starts with too."""
        rows = self.whole()
        kept = common_length(rows.ravel(), earlier.whole().ravel()) // rows[0].size if earlier else 0
        return Routes(rows[kept:].copy(), earlier if kept else None, kept)


def with_routes(sample: Sample, turns: Sequence[tuple[Ints, Routes]]) -> Sample:
    """Takes the sampled ids' versions and the routes of each turn that the sample was made of.

    A position that several turns ran is computed once, under the routes of the newest weights that did,
    and of the last turn among those.
    """
    places = np.arange(sample.length)
    scored = places[len(sample.prompt) :][slice(None) if sample.scored is None else sample.scored]
    lasts = scored[np.cumsum([len(versions) for versions, _ in turns]) - 1]
    numbers = np.searchsorted([fork.start for fork in sample.forks], lasts, side="right")
    branches, first = sample.by_branch(places), turns[0][1].own
    rows = np.zeros((sample.length - 1, *first.shape[1:]), first.dtype)
    for turn in np.argsort([versions[-1] for versions, _ in turns], kind="stable"):
        branch = branches[numbers[turn]]
        rows[branch[branch < lasts[turn]]] = turns[turn][1].whole()
    return replace(sample, inputs={**sample.inputs, ROUTES: rows})


def without_routes(sample: Sample) -> Sample:
    if ROUTES not in sample.inputs:
        return sample
    return replace(sample, inputs={name: rows for name, rows in sample.inputs.items() if name != ROUTES})
