"""The tokens with which a run's text ends a reply. A base model names none of them as its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from mindspeed_rl_port.data.chat import ChatFormat
from mindspeed_rl_port.data.conversation import Conversation
from mindspeed_rl_port.data.examples import Demonstration, Example, Pair, Tokenizer
from mindspeed_rl_port.data.replies import TAG
from mindspeed_rl_port.errors import UserError

_SAMPLED_EXAMPLES = 64
_TWO_TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
_WITH_REASONING = [_TWO_TURNS[0], _TWO_TURNS[1] | {"reasoning_content": "a"}]


def turn_endings(tokenizer: Tokenizer, chat: ChatFormat, examples: Sequence[Example]) -> set[int]:
    """The template's, and that of most examples: preprocessed ones were written by a template of their own.

    It does not depend on the work of tokenising, so a start from the cache finds the same.
    """
    endings: set[int] = set()
    with suppress(UserError):  # there may be no template, if the data needs none
        endings.update(_endings(tokenizer, chat.demonstration(Conversation(_TWO_TURNS))))
    sample = examples[:: len(examples) // _SAMPLED_EXAMPLES + 1]
    counts = Counter(token for example in sample for token in _endings(tokenizer, example))
    endings.update(token for token, count in counts.items() if 2 * count > counts.total())
    with suppress(UserError):  # gpt-oss's <|end|> ends an earlier turn, but also the reasoning within a reply
        endings.difference_update(chat.demonstration(Conversation(_WITH_REASONING)).response[:-2].tolist())
    # A reply that was cut may end with any token.
    added = tokenizer.added_tokens_decoder
    return {i for i in endings - {tokenizer.unk_token_id} if i in added and not TAG.search(str(added[i]))}


def _endings(tokenizer: Tokenizer, example: Example) -> Iterator[int]:
    """Each reply's last token, but for a line end after it."""
    replies = [example.chosen, example.rejected] if isinstance(example, Pair) else []
    if isinstance(example, Demonstration):
        ends = np.flatnonzero(example.scored & ~np.append(example.scored[1:], False))
        replies = [example.response[: end + 1] for end in ends]
    for reply in replies:
        yield from [i for i in reply[-2:].tolist() if str(tokenizer.decode([i])).strip()][-1:]
