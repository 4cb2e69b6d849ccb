"""Texts with their exact ids, so that a later text keeps the ids of the earlier one that it continues.

A control token that is meant as plain text has a BREAK after its first character. The tokenizer is given the
two sides apart, so it never sees the token. transformers' `sanitize_control_tokens` has the same aim, but
works only on a whole conversation that it tokenises itself, and only under the tokenizer's chat template.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from mindspeed_rl_port.agents.calls import REPLY_TAGS
from mindspeed_rl_port.data.encoder import Encoder, any_of
from mindspeed_rl_port.data.examples import Ids, Tokenizer

BREAK = "\ufdd0"  # Unicode keeps it for a program's own use.
_UNWRITABLE = re.compile(f"[{BREAK}\ud800-\udfff]")
_TAG = re.compile(r"<.+>|\[.+\]")  # Other added tokens are words of the vocabulary.

Seam = tuple[int, int]  # so many characters of a text are exactly so many of its ids


@dataclass(frozen=True, eq=False)
class Transcript:
    text: str
    ids: Ids
    seams: tuple[Seam, ...]  # in order: after each control token, and where a context or a reply ends

    def up_to(self, seam: int) -> "Transcript":
        characters, tokens = self.seams[seam]
        return Transcript(self.text[:characters], self.ids[:tokens], self.seams[: seam + 1])


EMPTY = Transcript("", np.empty(0, np.int32), ((0, 0),))


class Transcriber:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.encoder = Encoder(tokenizer)
        special = {str(token) for token in tokenizer.added_tokens_decoder.values() if token.special}
        added = self.encoder.added_ids
        self._controls = {
            t: i for t, i in added.items() if len(t) > 1 and (t in special or _TAG.fullmatch(t))
        }
        self._control_ids = frozenset(self._controls.values())
        self._control = any_of(self._controls)
        self._not_of_a_reply = any_of(self._controls.keys() - REPLY_TAGS)
        # A group's episodes begin alike, and all have the same text between their messages.
        self._encoded = lru_cache(maxsize=64)(self._encode)

    def as_plain(self, value: Any, is_reply: bool = False) -> Any:
        """Every text in it, with its control tokens broken. A reply keeps its think and call tags."""
        if isinstance(value, dict):
            return {self.as_plain(k, is_reply): self.as_plain(v, is_reply) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_plain(item, is_reply) for item in value]
        if not isinstance(value, str):
            return value
        text, count = _UNWRITABLE.sub("\ufffd", value), 1
        while count:  # one token may lie within another
            pattern = self._not_of_a_reply if is_reply else self._control
            text, count = pattern.subn(lambda token: token[0][0] + BREAK + token[0][1:], text)
        return text

    def extended(self, start: Transcript, text: str, ids: Sequence[int]) -> Transcript:
        """`ids` stand for `text`, however the tokenizer would encode it."""
        characters, tokens = len(start.text), len(start.ids)
        written = [(self._controls[t[0]], characters + t.end()) for t in self._control.finditer(text)]
        encoded = [(i, stop) for stop, i in enumerate(ids, tokens + 1) if i in self._control_ids]
        seams = [(w[1], e[1]) for w, e in zip(written, encoded, strict=False) if w[0] == e[0]]
        # A model may spell a tag out, or sample a token that has no text. Then the two cannot be paired.
        if not len(seams) == len(written) == len(encoded):
            seams = []
        if text:
            seams.append((characters + len(text), tokens + len(ids)))
        joined = np.concatenate([start.ids, np.array(ids, np.int32)])
        return Transcript(start.text + text, joined, (*start.seams, *seams))

    def transcribe(self, pieces: Sequence[str], earlier: Sequence[Transcript]) -> Transcript:
        """Keeps the most that any of `earlier` has in common with it, and encodes the rest."""
        text, kept = "".join(pieces), EMPTY
        for other in reversed(earlier):
            if len(other.text) > len(kept.text):
                kept = max(kept, self._common(other, text), key=lambda common: len(common.text))
        ids: list[int] = []
        skip = len(kept.text)
        for piece in pieces:
            before = piece[:skip]
            for part in piece[skip:].split(BREAK):
                ids += self._encoded(before, part)
                before = "\n"  # it is not the start of a text, and completes no token
            skip = max(skip - len(piece), 0)
        return self.extended(kept, text[len(kept.text) :], ids)

    def _encode(self, before: str, text: str) -> list[int]:
        ids = self.encoder.ids_after(before, text) if before else self.encoder.ids(text)
        return list(ids.tolist())

    def _common(self, other: Transcript, text: str) -> Transcript:
        count = bisect_left(other.seams, True, key=lambda seam: not text.startswith(other.text[: seam[0]]))
        while self.encoder.token_start(text, place := other.seams[count - 1][0]) != place:
            count -= 1  # a reply's last "<" is not the start of the template's <|im_end|>
        return other.up_to(count - 1)
