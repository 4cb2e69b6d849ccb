"""What each kind of training takes from a row. A prompt is never empty, nor is a response."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindspeed_rl_port.data.messages import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"  # transformers is slow to import
Ids = NDArray[np.int32]
RowKind = Literal["prompt", "labelled prompt", "demonstration", "pair"]  # what a row must hold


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
    options: Mapping[str, Any] = field(default_factory=dict)  # the template's keywords, `tools` among them


@dataclass(frozen=True, eq=False)
class Demonstration:
    """For SFT. The response runs from the first assistant token to the last."""

    prompt: Ids
    response: Ids
    scored: NDArray[np.bool_]  # [response]: false on the turns of others; true at both ends
    source: str = ""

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
    source: str = ""


Example = Prompt | Demonstration | Pair


class Totals:
    """What a start needs to know of all its examples. It is cached with them, to save going through them."""

    def __init__(self) -> None:
        self.digest = ""  # of what the model and the verifiers are given, whatever kind of file held it
        self.longest = 0  # tokens of a prompt in RL, or else of a prompt and its response
        self.sources: Counter[str] = Counter()
        self.columns: set[str] = set()  # those that any prompt's row has

    def count(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Passes them on. Checkpoints hold the digest, so the way in which it is made must stay."""
        digest, encode = hashlib.sha256(), json.JSONEncoder(default=str).encode
        for example in examples:
            names = ("ids", "prompt", "response", "scored", "chosen", "rejected")
            prompt, *replies = (getattr(example, name) for name in names if hasattr(example, name))
            parts = [np.asarray(ids, "<i4").tobytes() for ids in (prompt, *replies)]
            if isinstance(example, Prompt):
                self.columns.update(example.row)
                parts.append(encode([example.label, sorted(example.row.items())]).encode())
            for part in parts:
                digest.update(len(part).to_bytes(8, "little") + part)
            self.longest = max(self.longest, len(prompt) + max(map(len, replies), default=0))
            self.sources[example.source] += 1
            yield example
        self.digest = digest.hexdigest()[:32]
