"""What each kind of training takes from a row. A prompt is never empty, nor is a response."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Prompt:
    """For on-policy training."""

    ids: Ids
    text: str  # as the model sees it, template included
    label: str
    row: Mapping[str, Any]  # every column of the file, for verifiers


@dataclass(frozen=True, eq=False)
class Demonstration:
    """For SFT. The response runs from the first assistant token to the last."""

    prompt: Ids
    response: Ids
    scored: NDArray[np.bool_]  # [response]: false on the turns of others; true at both ends


@dataclass(frozen=True, eq=False)
class Pair:
    """For DPO."""

    prompt: Ids
    chosen: Ids
    rejected: Ids
