"""What ends a response before its length does: a stop token, or the token that completes a stop string."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache, cached_property

from transformers import PreTrainedTokenizerBase

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.rollout.backend import Assignment
from mindspeed_rl_port.weights.tokenizer import load_tokenizer

BROKEN = "\ufffd"  # what a part of a character decodes to
MOST_CHARACTER_BYTES = 4


class TokenText:
    """Ids as the text in which stop strings are sought: with special tokens, and with no spaces tidied."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.known = frozenset(tokenizer.get_vocab().values())  # a model has more ids, which have no text
        self.of_token = cache(lambda token: self.of([token]))

    def of(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))


class StopStrings:
    """Follows one response. It decodes only the newest tokens, so a token's cost does not grow with it."""

    def __init__(self, strings: Sequence[str], text: TokenText, sampled: Iterable[int]) -> None:
        self._strings, self._text = strings, text
        # A token has a byte at least. One more goes first, since a decoder may drop the first one's space.
        self._reach = max(len(string.encode()) for string in strings) + 1
        known = (token for token in sampled if token in text.known)
        self._newest = deque(known, self._reach + MOST_CHARACTER_BYTES - 1)

    def completed_by(self, token: int) -> bool:
        """Takes the response's next token."""
        if token not in self._text.known:
            return False
        self._newest.append(token)
        # Most tokens lack a string's last character. Only a character of one byte is sure to show there.
        own_text = " " + self._text.of_token(token)
        if all(string[-1].isascii() and string[-1] not in own_text for string in self._strings):
            return False
        # SentencePiece's decoder spoils a whole run of bytes that starts inside a character.
        newest = list(self._newest)
        for extra in range(MOST_CHARACTER_BYTES):
            text = self._text.of(newest[-self._reach - extra :])
            if not text.startswith(BROKEN):
                break
        return any(string in text for string in self._strings)


class Stops:
    """A rank's rules, which both back ends follow."""

    def __init__(self, config: Config) -> None:
        self._config, self._sampling = config, config.generate.sampling_config

    def ids(self, eos_ids: Iterable[int]) -> list[int]:
        """`ignore_eos` ignores the model's own stop tokens, and not those that the user named."""
        return [*(() if self._sampling.ignore_eos else eos_ids), *self._sampling.stop_token_ids]

    def strings(self, assignment: Assignment) -> StopStrings | None:
        strings = (*self._sampling.stop, *assignment.request.stop)
        return StopStrings(strings, self._text, assignment.sampled.tolist()) if strings else None

    @cached_property
    def _text(self) -> TokenText:
        """Without stop strings, a rank needs no tokenizer."""
        return TokenText(load_tokenizer(self._config))
