"""A sampled reply as the text that verifiers, logs and people read."""

import re
from collections.abc import Sequence
from functools import lru_cache

from mindspeed_rl_port.data.encoder import any_of
from mindspeed_rl_port.data.examples import Prompt, Tokenizer
from mindspeed_rl_port.data.messages import split_prefill
from mindspeed_rl_port.data.thinking import CLOSE, OPEN, open_block

# The names of tokens that give a reply its structure. Some tokenizers mark them as special.
TAG = re.compile(
    r"think|thought|reason|answer|solution|tool|function|python_tag|arg_(key|value)", re.IGNORECASE
)
# gpt-oss puts its reasoning and its answer into channels, whose names are plain words.
_CHANNEL = "<|channel|>"
_CHANNELS_AS_TAGS = {
    f"{_CHANNEL}analysis<|message|>": OPEN,
    f"<|end|><|start|>assistant{_CHANNEL}final<|message|>": CLOSE,
    f"{_CHANNEL}final<|message|>": "",
}
_CHANNEL_TOKENS = (_CHANNEL, "<|message|>", "<|end|>", "<|start|>")
_CHANNEL_MARKS = any_of([*_CHANNELS_AS_TAGS, *_CHANNEL_TOKENS])


def reply_text(tokenizer: Tokenizer, prompt: Prompt, ids: Sequence[int]) -> str:
    """`ids` were sampled after `prompt`, and come without the token that ended the turn.

    The text begins with any think block that the prompt left open, so it is a whole reply.
    """
    _, prefill = split_prefill(prompt.messages)
    return open_block(prompt.text, prefill["content"] if prefill else "") + sampled_text(tokenizer, ids)


def sampled_text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Without the special tokens, except those that give a reply its structure."""
    shown, marks = _shown_ids(tokenizer), _channel_ids(tokenizer)
    text = str(tokenizer.decode([i for i in ids if i in shown or i in marks], skip_special_tokens=False))
    return _CHANNEL_MARKS.sub(lambda mark: _CHANNELS_AS_TAGS.get(mark[0], ""), text) if marks else text


@lru_cache(maxsize=2)
def _channel_ids(tokenizer: Tokenizer) -> frozenset[int]:
    added = tokenizer.get_added_vocab()
    return frozenset(added[token] for token in _CHANNEL_TOKENS if token in added and _CHANNEL in added)


@lru_cache(maxsize=2)
def _shown_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """A model may have more embeddings than its tokenizer has tokens, and sample one that has no text."""
    special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    special.update(tokenizer.all_special_ids)
    return frozenset(i for text, i in tokenizer.get_vocab().items() if i not in special or TAG.search(text))
