"""What the controller hands to the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]


class Fork(NamedTuple):
    """A sample's tokens from `start` on are a new branch. They follow `kept` tokens of an earlier one."""

    start: int
    branch: int
    kept: int


class Segment(NamedTuple):
    """Input positions that are computed once for all the branches of a micro-batch that name them."""

    number: int
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Sample:
    """A prompt and all that followed it. The engine gives one output for each scored response token.

    A *branch* is one sequence as the model sees it. There is only one, unless an episode's turns fork.
    """

    group: int  # neighbours with one number answer one row
    prompt: Ints
    response: Ints
    scored: NDArray[np.bool_] | None = None  # None: every response token
    targets: Mapping[str, Floats] = field(default_factory=dict)  # the loss's inputs, one per output
    # For the model itself: [length - 1, ...] of any dtype, a row for each token but the last.
    inputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    forks: tuple[Fork, ...] = ()
    shared: tuple[tuple[Segment, ...], ...] = ()  # how each branch starts, once `with_sharing` has looked

    @classmethod
    def of_turns(cls, group: int, turns: Sequence[tuple[Ints, Ints]]) -> "Sample":
        """From each turn's context and sampled ids. A context adds only what no earlier turn holds."""
        (prompt, ids), *later = turns
        if not later:
            return cls(group, prompt, ids)
        branches, forks = [np.concatenate([prompt, ids])], []
        response, scored = [ids], [np.ones(len(ids), bool)]
        for context, ids in later:
            kept, branch = max((common_length(context, old), number) for number, old in enumerate(branches))
            if (branch, kept) == (len(branches) - 1, len(branches[-1])):
                branches.pop()  # this turn continues it
            else:
                forks.append(Fork(len(prompt) + sum(map(len, response)), branch, kept))
            branches.append(np.concatenate([context, ids]))
            response += [context[kept:], ids]
            scored += [np.zeros(len(context) - kept, bool), np.ones(len(ids), bool)]
        return cls(group, prompt, np.concatenate(response), np.concatenate(scored), forks=tuple(forks))

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response)

    @property
    def num_scored(self) -> int:
        return len(self.response) if self.scored is None else int(self.scored.sum())

    @property
    def branch_lengths(self) -> list[int]:
        return [fork.kept + end - fork.start for fork, end in self._spans()]

    @property
    def shared_by_branch(self) -> tuple[tuple[Segment, ...], ...]:
        return self.shared or ((),) * (len(self.forks) + 1)

    def by_branch(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Values for the prompt's and the response's tokens, as each branch meets them."""
        branches: list[NDArray[Any]] = []
        for fork, end in self._spans():
            own = values[fork.start : end]
            branches.append(np.concatenate([branches[fork.branch][: fork.kept], own]) if fork.kept else own)
        return branches

    def _spans(self) -> list[tuple[Fork, int]]:
        ends = [*(fork.start for fork in self.forks), self.length]
        return list(zip((Fork(0, 0, 0), *self.forks), ends, strict=True))

    def with_targets(self, **targets: ArrayLike) -> "Sample":
        """A copy with more targets. A single number stands for every scored token."""
        shape = (self.num_scored,)
        added = {name: np.broadcast_to(np.asarray(t, np.float32), shape) for name, t in targets.items()}
        return replace(self, targets={**self.targets, **added})

    def __reduce__(self) -> tuple[Any, ...]:
        """A target that is one number travels as that number. numpy would write it out for every token."""
        targets = {
            name: float(t[0]) if len(t) and t.strides == (0,) else t for name, t in self.targets.items()
        }
        return _unpickle, (vars(self) | {"targets": targets},)


def _unpickle(fields: Mapping[str, Any]) -> Sample:
    sample = Sample(**fields)
    constants = {name: target for name, target in sample.targets.items() if isinstance(target, float)}
    return sample.with_targets(**constants) if constants else sample


def common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    """How many items two flat arrays start with alike."""
    differs = first[: len(second)] != second[: len(first)]
    return int(differs.argmax()) if differs.any() else len(differs)
