"""Text to token ids, and places in a text to places among its ids, for any kind of tokenizer."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np

from mindspeed_rl_port.data.examples import Ids, Tokenizer
from mindspeed_rl_port.errors import UserError

_CONTEXT_CHARACTERS = 8  # enough to show a tokenizer that a reply is not the start of a text


def shared_length(left: Sequence[Any], right: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(eq, left, right)))


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of them at each place. With no tokens it finds nothing."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Encoder:
    """It adds no special token of its own accord. A template writes those that it wants."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = {str(token): i for i, token in tokenizer.added_tokens_decoder.items() if str(token).strip()}
        self.added_ids = added
        self._added = any_of(added)
        self._next_added = re.compile(rf"\s*({self._added.pattern})")
        self._longest_added = max(map(len, added), default=0)
        self._context_ids = lru_cache(maxsize=16)(lambda text: self._encode(text)["input_ids"])

    def ids(self, *pieces: str) -> Ids:
        """Each piece is tokenised on its own."""
        return np.array([i for piece in pieces if piece for i in self._encode(piece)["input_ids"]], np.int32)

    def ids_after(self, prompt: str, reply: str) -> Ids:
        """A reply as it follows its prompt. On its own, SentencePiece would put a space before it."""
        context = prompt[self.token_start(prompt, max(len(prompt) - _CONTEXT_CHARACTERS, 0)) :]
        before, ids = self._context_ids(context), self._encode(context + reply)["input_ids"]
        # Where a token spans both, the prompt keeps the ids that it has when the model is asked.
        return np.array(ids[len(before) :], np.int32) if ids[: len(before)] == before else self.ids(reply)

    def ids_within(self, text: str, spans: Sequence[tuple[int, int]]) -> tuple[Ids, list[slice]]:
        """The ids of the whole text, and those that lie in each span of its characters."""
        if not self._tokenizer.is_fast:  # it gives no offsets, so the text up to each place is tokenised
            ids = self._encode(text)["input_ids"]

            def count(place: int) -> int:
                return shared_length(ids, self._encode(text[:place])["input_ids"])

            return np.array(ids, np.int32), [slice(count(start), count(stop)) for start, stop in spans]
        encoding = self._encode(text, return_offsets_mapping=True)
        starts, stops = np.array(encoding["offset_mapping"]).reshape(-1, 2).T
        found = [
            slice(stops.searchsorted(start, "right"), starts.searchsorted(stop)) for start, stop in spans
        ]
        return np.array(encoding["input_ids"], np.int32), found

    def added_token_at(self, text: str, place: int) -> re.Match[str] | None:
        """A token such as <|im_end|> that comes next, perhaps after white space. Group 1 is the token."""
        return self._next_added.match(text, place)

    def last_added_token(self, text: str) -> str:
        """The one that the text ends with, but for white space. Empty if there is none."""
        return max(filter(text.rstrip().endswith, self.added_ids), key=len, default="")

    def token_start(self, text: str, place: int) -> int:
        """`place`, or the start of the added token that it would cut in two."""
        near = self._added.finditer(text, max(place - self._longest_added, 0), place + self._longest_added)
        return next((token.start() for token in near if token.start() < place < token.end()), place)

    def eos_id(self) -> int:
        eos = self._tokenizer.eos_token_id
        if not isinstance(eos, int):
            raise UserError("the tokenizer has no EOS token to end an answer. Set eos_token in its config.")
        return eos

    def with_eos(self, ids: Ids) -> Ids:
        return np.append(ids, np.int32(self.eos_id()))

    def _encode(self, text: str, **options: Any) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"the text holds half a character, {text[error.start]!r}. Remove it.") from None
        try:
            return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)
        except Exception as error:  # a tokenizer written in Python may raise anything
            raise UserError(f"the tokenizer cannot encode the text: {error!r:.200}.") from None
