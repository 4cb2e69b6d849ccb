"""Verifiers of a response's form. They ignore the label."""

import re
from collections.abc import Mapping
from typing import Any

from mindspeed_rl_port.rewards.extraction import last_box

_PARTS = ("<think>", "</think>", "<answer>", "</answer>", "\\boxed")
_STEP = re.compile(
    r"\bStep \d+:|^[ \t]*(?:\d+[.)]|[-*])[ \t]|\b(?:First|Second|Third|Next|Finally)(?:ly)?,", re.MULTILINE
)


def is_framed(response: str) -> bool:
    """Whether the whole text runs <think>...</think>...<answer>...\\boxed{...}...</answer>."""
    blocks = _after_thinking(response)
    return blocks is not None and last_box(blocks[1]) is not None


def think_then_answer(response: str, label: str, row: Mapping[str, Any]) -> float:
    blocks = _after_thinking(response)
    return float(blocks is not None and not blocks[0].strip())


def strict_format(response: str, label: str, row: Mapping[str, Any]) -> float:
    return 1.0 if is_framed(response) and all(response.count(part) == 1 for part in _PARTS) else -0.5


def step(response: str, label: str, row: Mapping[str, Any]) -> float:
    return min(1.0, len(_STEP.findall(response)) / 3)


def _after_thinking(response: str) -> tuple[str, str] | None:
    """The text between the think and answer blocks, and the answer block's content."""
    text = response.strip()
    if not (text.startswith("<think>") and text.endswith("</answer>")):
        return None
    between, opened, answer = text.partition("</think>")[2].partition("<answer>")
    return (between, answer.removesuffix("</answer>")) if opened else None
