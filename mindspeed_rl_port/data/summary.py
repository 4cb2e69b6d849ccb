"""What start-up shows of the data, so that a wrong file, column or template is seen before training."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from mindspeed_rl_port.data.examples import Demonstration, Example, Ids, Prompt, Tokenizer

_SHOWN_CHARACTERS, _SHOWN_NAMES, _SHOWN_TURNS = 600, 8, 6


def some_of(names: Sequence[str], most: int = _SHOWN_NAMES) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def describe_sources(use: str, rows: Counter[str]) -> list[str]:
    counts = [f"{name} {count:,}" for name, count in rows.items()]
    return [f"{use.capitalize()} rows by source: {some_of(counts)}."] if len(counts) > 1 else []


def describe_weights(names: Sequence[str], sizes: Sequence[int], weights: Sequence[float]) -> str:
    shares = (
        f"{100 * weight / sum(weights):.3g}% from the {size:,} row{'s' * (size != 1)} of {name}"
        for name, size, weight in zip(names, sizes, weights, strict=True)
    )
    return f"data_weights: each batch takes {', '.join(shares)}."


def describe_example(example: Example, use: str, tokenizer: Tokenizer) -> list[str]:
    """It is decoded from the ids, and quoted so that its spaces and line breaks show."""
    parts = [f"  {name + ':':<13}{_quoted(text)}" for name, text in _parts(example, tokenizer)]
    if len(parts) > _SHOWN_TURNS:
        parts[_SHOWN_TURNS - 2 : -2] = ["  ..."]
    return [f"The first {use} row, as the model sees it:", *parts]


def _parts(example: Example, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    def text(ids: Ids) -> str:
        return str(tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))

    yield "prompt", text(example.ids if isinstance(example, Prompt) else example.prompt)
    if isinstance(example, Prompt):
        yield from [("label", example.label)] if example.label else []
    elif isinstance(example, Demonstration):
        for is_scored, places in groupby(range(len(example.scored)), example.scored.__getitem__):
            yield "learned" if is_scored else "not learned", text(example.response[list(places)])
    else:
        yield from (("chosen", text(example.chosen)), ("rejected", text(example.rejected)))


def _quoted(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    ends = [text] if len(text) <= _SHOWN_CHARACTERS + half else [text[:half], text[-half:]]
    gap = f" ... {len(text) - 2 * half:,} more characters ... "
    return gap.join(json.dumps(end, ensure_ascii=False) for end in ends)
