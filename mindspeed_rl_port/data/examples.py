"""What each kind of training takes from a row. A prompt is never empty, nor is a response."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindspeed_rl_port.data.messages import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"  # transformers is slow to import
Ids = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Prompt:
    """For on-policy training."""

    ids: Ids
    text: str  # as the model sees it, template included
    label: str
    row: Mapping[str, Any]  # every column of the file, for verifiers
    messages: Sequence[Message] = ()  # what the template was given. Preprocessed data has none
    place: str = ""  # for error messages: "train.jsonl, line 3"
    source: str = ""  # the row's data_source, or else its file's stem


@dataclass(frozen=True, eq=False)
class Demonstration:
    """For SFT. The response runs from the first assistant token to the last."""

    prompt: Ids
    response: Ids
    scored: NDArray[np.bool_]  # [response]: false on the turns of others; true at both ends

    @classmethod
    def of(cls, ids: Ids, scored: NDArray[np.bool_]) -> Self:
        """The response runs from the first scored token to the last."""
        first, last = np.flatnonzero(scored)[[0, -1]]
        return cls(ids[:first], ids[first : last + 1], scored[first : last + 1])


@dataclass(frozen=True, eq=False)
class Pair:
    """For DPO."""

    prompt: Ids
    chosen: Ids
    rejected: Ids


Example = Prompt | Demonstration | Pair
