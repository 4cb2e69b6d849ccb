"""Loads a run's training and validation examples, and fits them to its length limits."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from mindspeed_rl_port.config.schema import VERIFIER_NAMES, Config
from mindspeed_rl_port.data.builder import Builder, build_each
from mindspeed_rl_port.data.examples import Demonstration, Pair, Prompt
from mindspeed_rl_port.data.sources import Row
from mindspeed_rl_port.data.store import Stored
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
    build: Callable[[Builder, Row], Example]
    fit: Callable[[Example], Example | None]  # gives the example itself, a cut copy, or None to drop it
    why_dropped: str
    why_cut: str


def load_examples(config: Config, tokenizer: "Tokenizer") -> Splits[Any]:
    """The examples of the type that `config.algorithm` trains on."""
    if config.on_policy:
        return load_prompts(config, tokenizer)
    return (
        load_pairs(config, tokenizer) if config.algorithm == "dpo" else load_demonstrations(config, tokenizer)
    )


def load_prompts(config: Config, tokenizer: "Tokenizer") -> Splits[Prompt]:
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
    build = partial(Builder.prompt, needs_label=needs_label)
    return _load(config, tokenizer, _Kind(build, fit, why_dropped, why_cut))


def load_demonstrations(config: Config, tokenizer: "Tokenizer") -> Splits[Demonstration]:
    limit = config.max_sample_tokens

    def fit(example: Demonstration) -> Demonstration | None:
        room = limit - len(example.prompt)
        if room < 1:
            return None
        if len(example.response) <= room:
            return example
        end = np.flatnonzero(example.scored[:room])[-1] + 1
        return Demonstration(example.prompt, example.response[:end], example.scored[:end])

    return _load(config, tokenizer, _Kind(Builder.demonstration, fit, *_offline_reasons(limit)))


def load_pairs(config: Config, tokenizer: "Tokenizer") -> Splits[Pair]:
    limit = config.max_sample_tokens

    def fit(pair: Pair) -> Pair | None:
        room = limit - len(pair.prompt)
        if room < 1:
            return None
        if max(len(pair.chosen), len(pair.rejected)) <= room:
            return pair
        return Pair(pair.prompt, pair.chosen[:room], pair.rejected[:room])

    return _load(config, tokenizer, _Kind(Builder.pair, fit, *_offline_reasons(limit)))


def _offline_reasons(limit: int) -> tuple[str, str]:
    return (
        f"the prompt leaves no room for a response in {limit} tokens (seq_length)",
        f"a response loses its end, to fit {limit} tokens with its prompt (seq_length)",
    )


def _load(config: Config, tokenizer: "Tokenizer", kind: _Kind[Example]) -> Splits[Example]:
    run = config.actor
    builder = Builder(tokenizer, run, pairs=config.algorithm == "dpo")

    def fitted(rows: Iterable[Row], source: str, use: str, most: int | None) -> Iterator[Example]:
        tally: Counter[str] = Counter()
        for whole in build_each(rows, partial(kind.build, builder)):
            example = kind.fit(whole)
            tally["dropped" if example is None else "whole" if example is whole else "cut"] += 1
            if example is not None:
                yield example
            if tally["whole"] + tally["cut"] == most:
                break
        if tally["dropped"] == tally.total() > 0:
            raise UserError(f"{source}: no {use} row is left: in each, {kind.why_dropped}. Raise that limit.")
        for action, why in (("dropped", kind.why_dropped), ("cut", kind.why_cut)):
            if tally[action]:
                builder.notices.append(
                    f"{source}: {action} {tally[action]} of {tally.total()} {use} rows: {why}."
                )

    train, valid = _divide(config, builder)
    most_valid = None if run.eval_iters is None else run.eval_iters * run.global_batch_size
    return Splits(
        Stored(fitted(train, run.data_path, "training", None)),
        list(fitted(valid, run.valid_data_path or run.data_path, "validation", most_valid)),
        builder.notices,
    )


def _divide(config: Config, builder: Builder) -> tuple[Iterable[Row], Iterable[Row]]:
    """The training and validation rows. `split` cuts in file order, before any row is dropped."""
    run, notices = config.actor, builder.notices
    source, size = builder.open(run.data_path)
    weights = list(accumulate(map(Fraction, run.split or (1,))))
    first, second = (round(size * weight / weights[-1]) for weight in [*weights, weights[-1]][:2])
    if not first:
        raise UserError(f"{run.data_path}: split leaves none of its {size} rows for training. Change it.")
    if first == second and run.split and run.split[1] and not run.valid_data_path:
        notices.append(f"{run.data_path}: split's validation share of {size} rows rounds to none.")
    if run.eval_iters == 0 or run.valid_data_path:
        second = first
    if second < size:
        notices.append(f"{run.data_path}: split leaves {size - second} of {size} rows unused.")
    valid: Iterable[Row] = islice(source, first, second) if second > first else ()
    if run.valid_data_path and run.eval_iters != 0:
        valid, _ = builder.open(run.valid_data_path, held_out=True)
        if valid.is_generated and not source.is_generated:
            notices.append(
                f"Evaluation uses {run.valid_data_path}. Set valid_data_path to use your own data."
            )
    return islice(source, first), valid
