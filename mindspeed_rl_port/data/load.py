"""Loads a run's training and validation examples, and fits them to its length limits."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.rl import VERIFIER_NAMES
from mindspeed_rl_port.data.example_builder import Builder, Layout, Reading, build_each
from mindspeed_rl_port.data.examples import Demonstration, Pair, Prompt
from mindspeed_rl_port.data.row_source import Row
from mindspeed_rl_port.data.store import StoredExamples
from mindspeed_rl_port.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Example = TypeVar("Example", Prompt, Demonstration, Pair)

_COMPARE_WITH_LABEL = set(VERIFIER_NAMES) - {"format", "strict_format", "step"}


@dataclass(frozen=True)
class Splits(Generic[Example]):
    train: Sequence[Example]
    valid: Sequence[Example]
    notices: list[str]  # for the user: rows dropped, cut or unused


@dataclass(frozen=True)
class _Kind(Generic[Example]):
    layout: Layout
    build: Callable[[Builder, Row], Example]
    fit: Callable[[Example], Example | None]  # gives the example itself, a cut copy, or None to drop it
    why_dropped: str
    why_cut: str


def load_examples(config: Config, tokenizer: "Tokenizer", reading: Reading | None = None) -> Splits[Any]:
    """The examples of the type that `config.algorithm` trains on."""
    kind: _Kind[Any]
    if config.on_policy:
        kind = _prompts(config, tokenizer)
    else:
        kind = _pairs(config) if config.algorithm == "dpo" else _demonstrations(config)
    return _load(config, tokenizer, kind, reading or Reading())


def _prompts(config: Config, tokenizer: "Tokenizer") -> _Kind[Prompt]:
    limit, kept = config.rl.max_prompt_length, config.max_prompt_tokens
    needs_label = config.rl.rule_reward and not _COMPARE_WITH_LABEL.isdisjoint(config.rl.verifier_function)

    def fit(prompt: Prompt) -> Prompt | None:
        if len(prompt.ids) >= limit:
            return None
        if len(prompt.ids) <= kept:
            return prompt
        ids = prompt.ids[:kept]
        return replace(prompt, ids=ids, text=str(tokenizer.decode(ids.tolist())))

    why_dropped = f"the prompt has {limit} tokens or more (rl_config.max_prompt_length)"
    why_cut = f"the prompt keeps only its first {kept} tokens (seq_length)"
    return _Kind("labelled prompt" if needs_label else "prompt", Builder.prompt, fit, why_dropped, why_cut)


def _demonstrations(config: Config) -> _Kind[Demonstration]:
    limit = config.max_sample_tokens

    def fit(example: Demonstration) -> Demonstration | None:
        room = limit - len(example.prompt)
        if room < 1:
            return None
        if len(example.response) <= room:
            return example
        end = np.flatnonzero(example.scored[:room])[-1] + 1
        return Demonstration(example.prompt, example.response[:end], example.scored[:end])

    return _Kind("demonstration", Builder.demonstration, fit, *_offline_reasons(limit))


def _pairs(config: Config) -> _Kind[Pair]:
    limit = config.max_sample_tokens

    def fit(pair: Pair) -> Pair | None:
        room = limit - len(pair.prompt)
        if room < 1:
            return None
        if max(len(pair.chosen), len(pair.rejected)) <= room:
            return pair
        return Pair(pair.prompt, pair.chosen[:room], pair.rejected[:room])

    return _Kind("pair", Builder.pair, fit, *_offline_reasons(limit))


def _offline_reasons(limit: int) -> tuple[str, str]:
    return (
        f"the prompt leaves no room for a response in {limit} tokens (seq_length)",
        f"a response loses its end, to fit {limit} tokens with its prompt (seq_length)",
    )


def _load(config: Config, tokenizer: "Tokenizer", kind: _Kind[Example], reading: Reading) -> Splits[Example]:
    run, data = config.run, config.data
    builder = Builder(tokenizer, data, kind.layout, reading)
    # Rows that differ only in a column such as an id are no copies, but must not be on both sides either.
    keeps_apart = data.split and data.split[1] and not data.valid_data_path and not reading.every_row
    trained: set[bytes] = set()

    def fitted(rows: Iterable[Row], source: str, use: str, most: int | None) -> Iterator[Example]:
        tally: Counter[str] = Counter()
        for whole in build_each(rows, partial(kind.build, builder)):
            if keeps_apart and use == "training":
                trained.add(_content(whole))
            elif keeps_apart and _content(whole) in trained:
                tally["trained"] += 1
                continue
            example = kind.fit(whole)
            tally["dropped" if example is None else "whole" if example is whole else "cut"] += 1
            if example is not None:
                yield example
            if tally["whole"] + tally["cut"] == most:
                break
        if tally["dropped"] == tally.total() > 0:
            raise UserError(f"{source}: no {use} row is left: in each, {kind.why_dropped}. Raise that limit.")
        for action, count, why in (
            ("dropped", tally["dropped"], kind.why_dropped),
            ("dropped", tally["trained"], "a training row has the same text"),
            ("cut", tally["cut"], kind.why_cut),
        ):
            if count:
                builder.notices.append(f"{source}: {action} {count} of {tally.total()} {use} rows: {why}.")

    train, valid = _divide(config, builder)
    most_valid = None if run.eval_iters is None else run.eval_iters * run.global_batch_size
    return Splits(
        StoredExamples(fitted(train, data.data_path, "training", None)),
        list(fitted(valid, data.valid_data_path or data.data_path, "validation", most_valid)),
        builder.notices,
    )


def _content(example: Prompt | Demonstration | Pair) -> bytes:
    """What the model is given and judged by. With no label, a verifier may judge by any column."""
    parts: list[object] = [ids.tobytes() for ids in vars(example).values() if isinstance(ids, np.ndarray)]
    if isinstance(example, Prompt):
        parts.append(example.label or sorted(example.row.items()))
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _divide(config: Config, builder: Builder) -> tuple[Iterable[Row], Iterable[Row]]:
    """The training and validation rows. `split` cuts in file order, before the length limits apply."""
    run, data, notices = config.run, config.data, builder.notices
    selection = builder.open(data.data_path)
    size = selection.size
    weights = list(accumulate(map(Fraction, data.split or (1,))))
    first, second = (round(size * weight / weights[-1]) for weight in [*weights, weights[-1]][:2])
    if not first:
        raise UserError(f"{data.data_path}: split leaves none of its {size} rows for training. Change it.")
    if first == second and data.split and data.split[1] and not data.valid_data_path:
        notices.append(f"{data.data_path}: split's validation share of {size} rows rounds to none.")
    if run.eval_iters == 0 or data.valid_data_path:
        second = first
    if second < size:
        notices.append(f"{data.data_path}: split leaves {size - second} of {size} rows unused.")
    valid = selection.rows(first, second)
    if data.valid_data_path and run.eval_iters != 0:
        held_out = builder.open(data.valid_data_path, held_out=True)
        valid = held_out.rows()
        if held_out.source.is_generated and not selection.source.is_generated:
            notices.append(
                f"Evaluation uses {data.valid_data_path}. Set valid_data_path to use your own data."
            )
    return selection.rows(0, first), valid
