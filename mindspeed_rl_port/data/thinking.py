"""Think blocks: where a reply's reasoning lies, and whether a prompt leaves a block open."""

import re

OPEN, CLOSE = "<think>", "</think>"
NO_THOUGHT = f"{OPEN}\n\n{CLOSE}\n\n"

_OPENING = re.compile(rf"\s*{OPEN}\n?")
# How ChatML, Llama 3, DeepSeek and plain dialogues begin the assistant's turn. DeepSeek's bars are wide.
_REPLY_HEADER = re.compile(
    r"<\|im_start\|>assistant|assistant<\|end_header_id\|>|<[|\uff5c][Aa]ssistant[|\uff5c]>|\bAssistant:"
)
_OTHER_TURN = re.compile(r"<[|\uff5c]|</s>|\[/INST\]|<end_of_turn>|\b(?:User|Human):")
_WITHIN_A_SENTENCE = re.compile(r"""([\w,] +|["'`])\Z""")


def is_open(text: str) -> bool:
    return text.rfind(OPEN) > text.rfind(CLOSE)


def opens(reply: str) -> bool:
    return bool(_OPENING.match(reply))


def without_opening(reply: str) -> str:
    return reply[match.end() :] if (match := _OPENING.match(reply)) else reply


def begins_inside(reply: str) -> bool:
    """Whether it closes a block that it did not open, as a model does whose prompt opened one."""
    thought, closed, _ = reply.partition(CLOSE)
    return bool(closed) and OPEN not in thought


def split_thought(reply: str) -> tuple[str, str]:
    """The reasoning, and the answer after it."""
    if CLOSE not in reply:
        return "", reply
    return reply.partition(CLOSE)[0].rpartition(OPEN)[2], reply.rpartition(CLOSE)[2]


def open_block(prompt: str, prefill: str = "") -> str:
    """The prompt's end, from a <think> that the assistant's turn has not closed. Empty if there is none.

    Preprocessed data has only the text, so a tag that a user mentions is told by what stands around it.
    """
    if not is_open(prompt):
        return ""
    before, _, after = prompt.rpartition(OPEN)
    if is_open(prefill):
        return OPEN + after
    _, *replies = _REPLY_HEADER.split(before)
    if replies and not _OTHER_TURN.search(replies[-1] + after) and not _REPLY_HEADER.search(after):
        return OPEN + after
    return "" if after.strip() or _WITHIN_A_SENTENCE.search(before[-80:]) else OPEN + after
