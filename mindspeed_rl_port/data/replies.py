"""A sampled reply as the text that verifiers, logs and people read."""

from collections.abc import Sequence

from mindspeed_rl_port.data.examples import Prompt, Tokenizer


def reply_text(tokenizer: Tokenizer, prompt: Prompt, ids: Sequence[int]) -> str:
    """`ids` were sampled after `prompt`, and come without the token that ended the turn."""
    return str(tokenizer.decode(list(ids), skip_special_tokens=True))
