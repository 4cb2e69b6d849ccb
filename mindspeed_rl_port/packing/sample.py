"""What the controller hands to the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True, eq=False)
class Sample:
    """A prompt and one response. The engine gives one output for each scored response token."""

    group: int  # neighbours with one number have one prompt, which may be computed once
    prompt: Ints
    response: Ints
    scored: NDArray[np.bool_] | None = None  # None: every response token
    targets: Mapping[str, Floats] = field(default_factory=dict)  # the loss's inputs, one per output
    # For the model itself: [length - 1, ...] of any dtype, a row for each token that is an input.
    inputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response)

    @property
    def num_scored(self) -> int:
        return len(self.response) if self.scored is None else int(self.scored.sum())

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
