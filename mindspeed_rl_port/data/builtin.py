"""The generated quick-start task: which of two two-digit numbers is larger."""

import hashlib
import itertools
from typing import Any

from mindspeed_rl_port.errors import UserError

PREFIX = "builtin:"
_PROMPT = (
    "<|im_start|>user\nWhich number is larger, {a} or {b}?<|im_end|>\n<|im_start|>assistant\nThe answer is"
)
_TEST_ROWS = 200


def builtin_rows(name: str) -> list[dict[str, Any]]:
    """The task's rows, the same in every run. No pair of numbers is in both parts, in either order."""
    pairs = sorted(itertools.combinations(range(10, 100), 2), key=_scrambled)
    if name == "builtin:larger_number:test":
        questions = [pair[::-1] if i % 2 else pair for i, pair in enumerate(pairs[:_TEST_ROWS])]
    elif name == "builtin:larger_number:train":
        questions = sorted((q for pair in pairs[_TEST_ROWS:] for q in (pair, pair[::-1])), key=_scrambled)
    else:
        raise UserError(
            f"There is no '{name}'. Use builtin:larger_number:train or builtin:larger_number:test."
        )
    return [_row(*question) for question in questions]


def _row(a: int, b: int) -> dict[str, Any]:
    replies = {"response": f" {max(a, b)}.", "chosen": f" {max(a, b)}.", "rejected": f" {min(a, b)}."}
    return {"prompt": _PROMPT.format(a=a, b=b), "labels": str(max(a, b)), **replies}


def _scrambled(pair: tuple[int, ...]) -> bytes:
    return hashlib.sha256(bytes(pair)).digest()
