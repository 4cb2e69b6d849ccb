"""Loads a run's training and validation examples, and fits them to its length limits."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.data import DataConfig
from mindspeed_rl_port.config.schema.rl import LABEL_VERIFIERS
from mindspeed_rl_port.data import cache
from mindspeed_rl_port.data.example_builder import ExampleBuilder, build_each
from mindspeed_rl_port.data.examples import Demonstration, Example, Pair, Prompt, Tokenizer
from mindspeed_rl_port.data.row_reader import Reading, RowKind
from mindspeed_rl_port.data.row_source import Row, RowSource
from mindspeed_rl_port.errors import UserError


@dataclass(frozen=True)
class Splits:
    train: Sequence[Any]  # examples, all of one type
    valid: Sequence[Any]
    notices: list[str]  # for the user: rows dropped, cut or unused


@dataclass(frozen=True)
class _Limits:
    too_long: int  # a prompt of this many tokens is dropped
    kept: int  # tokens of a prompt in RL, or else of a prompt and its response
    why_dropped: str
    why_cut: str
    most_valid: int | None  # rows


def load_examples(config: Config, tokenizer: Tokenizer, reading: Reading | None = None) -> Splits:
    """The examples of the type that `config.algorithm` trains on. With no `data_path`, `train` is empty."""
    data, limits = config.data, _limits(config)
    builder = ExampleBuilder(tokenizer, data, _row_kind(config), reading)
    own = builder.find(data.data_path) if data.data_path else None
    is_evaluated = limits.most_valid != 0
    held_out = builder.find(data.valid_data_path, True) if data.valid_data_path and is_evaluated else None
    uncached = len(builder.notices)  # those so far, such as that the hub is down, are of this start alone

    files = [source.all_files if source else [] for source in (own, held_out)]
    files.append([Path(os.path.expanduser(data.prompt_type_path))] if data.prompt_type_path else [])
    fingerprint = builder.fingerprint()
    find_entry = partial(cache.entry_for, list(chain(*files)), [fingerprint, limits, files])
    entry = find_entry() if fingerprint else None
    if entry and (cached := cache.read(entry)):
        train, (valid, notices) = cached
        return Splits(train, valid, builder.notices + notices)

    train, valid = _tokenise(builder, data, limits, own, held_out)
    try:
        if entry and entry == find_entry():  # a file may have changed while it was read
            cache.write(entry, train, (valid, builder.notices[uncached:]))
    except OSError as error:
        builder.note(f"Cannot cache the examples ({error}). Set MSRL_CACHE to another folder.")
    return Splits(train, valid, builder.notices)


def _row_kind(config: Config) -> RowKind:
    if not config.on_policy:
        return "pair" if config.algorithm == "dpo" else "demonstration"
    needs_label = config.rl.rule_reward and set(LABEL_VERIFIERS) & set(config.rl.verifier_function)
    return "labelled prompt" if needs_label else "prompt"


def _limits(config: Config) -> _Limits:
    if config.on_policy:
        too_long, kept = config.rl.max_prompt_length, config.max_prompt_tokens
        why_dropped = f"the prompt has {too_long} tokens or more (rl_config.max_prompt_length)"
        why_cut = f"the prompt keeps only its first {kept} tokens (seq_length)"
    else:
        too_long = kept = config.max_sample_tokens
        why_dropped = f"the prompt leaves no room for a response in {kept} tokens (seq_length)"
        why_cut = f"a response loses its end, to fit {kept} tokens with its prompt (seq_length)"
    most_valid = config.run.eval_iters and config.run.eval_iters * config.run.global_batch_size
    return _Limits(too_long, kept, why_dropped, why_cut, most_valid)


def _fit(example: Example, limits: _Limits, tokenizer: Tokenizer) -> Example | None:
    """The example itself, a cut copy, or None to drop it."""
    prompt = example.ids if isinstance(example, Prompt) else example.prompt
    if len(prompt) >= limits.too_long:
        return None
    room = limits.kept - len(prompt)
    if isinstance(example, Prompt) and room < 0:
        return replace(example, ids=prompt[:room], text=str(tokenizer.decode(prompt[:room].tolist())))
    if isinstance(example, Pair) and max(len(example.chosen), len(example.rejected)) > room:
        return Pair(prompt, example.chosen[:room], example.rejected[:room])
    if isinstance(example, Demonstration) and len(example.response) > room:
        end = np.flatnonzero(example.scored[:room])[-1] + 1
        return Demonstration(prompt, example.response[:end], example.scored[:end])
    return example


def _tokenise(
    builder: ExampleBuilder,
    data: DataConfig,
    limits: _Limits,
    own: RowSource | None,
    held_out: RowSource | None,
) -> tuple[cache.StoredItems, list[Example]]:
    """It is given only what the cache's key covers."""
    # Rows that differ only in a column such as an id are no copies, but must not be on both sides either.
    keeps_apart = data.split and data.split[1] and not data.valid_data_path and not builder.reading.every_row
    trained: set[bytes] = set()

    def fitted(rows: Iterable[Row], source: str, use: str, most: int | None) -> Iterator[Any]:
        tally: Counter[str] = Counter()
        for whole in build_each(rows, builder.example):
            if keeps_apart and use == "training":
                trained.add(_content(whole))
            elif keeps_apart and _content(whole) in trained:
                tally["trained"] += 1
                continue
            example = _fit(whole, limits, builder.tokenizer)
            tally["dropped" if example is None else "whole" if example is whole else "cut"] += 1
            if example is not None:
                yield example
            if tally["whole"] + tally["cut"] == most:
                break
        if tally["dropped"] == tally.total() > 0:
            raise UserError(
                f"{source}: no {use} row is left: in each, {limits.why_dropped}. Raise that limit."
            )
        for action, count, why in (
            ("dropped", tally["dropped"], limits.why_dropped),
            ("dropped", tally["trained"], "a training row has the same text"),
            ("cut", tally["cut"], limits.why_cut),
        ):
            if count:
                builder.note(f"{source}: {action} {count} of {tally.total()} {use} rows: {why}.")

    train, valid = _divide(builder, data, own, limits.most_valid != 0) if own else ((), ())
    if held_out:
        valid = builder.select(held_out).rows()
        if held_out.is_generated and own and not own.is_generated:
            builder.note(f"Evaluation uses {held_out.name}. Set valid_data_path to use your own data.")
    return (
        cache.StoredItems(fitted(train, data.data_path, "training", None)),
        list(fitted(valid, data.valid_data_path or data.data_path, "validation", limits.most_valid)),
    )


def _content(example: Example) -> bytes:
    """What the model is given and judged by. With no label, a verifier may judge by any column."""
    parts: list[object] = [ids.tobytes() for ids in vars(example).values() if isinstance(ids, np.ndarray)]
    if isinstance(example, Prompt):
        parts.append(example.label or sorted(example.row.items()))
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _divide(
    builder: ExampleBuilder, data: DataConfig, source: RowSource, is_evaluated: bool
) -> tuple[Iterable[Row], Iterable[Row]]:
    """The training and validation rows. `split` cuts in file order, before the length limits apply."""
    selection = builder.select(source)
    size = selection.size
    weights = list(accumulate(map(Fraction, data.split or (1,))))
    first, second = (round(size * weight / weights[-1]) for weight in [*weights, weights[-1]][:2])
    if not first:
        raise UserError(f"{source.name}: split leaves none of its {size} rows for training. Change it.")
    if first == second and data.split and data.split[1] and not data.valid_data_path:
        builder.note(f"{source.name}: split's validation share of {size} rows rounds to none.")
    if not is_evaluated or data.valid_data_path:
        second = first
    if second < size:
        builder.note(f"{source.name}: split leaves {size - second} of {size} rows unused.")
    return selection.rows(0, first), selection.rows(first, second)
