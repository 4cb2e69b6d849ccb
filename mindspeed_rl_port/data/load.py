"""Loads a run's training and validation examples, and fits them to its length limits."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from mindspeed_rl_port.config.schema import VERIFIER_NAMES, Config
from mindspeed_rl_port.data.chat import ChatFormat
from mindspeed_rl_port.data.columns import USUAL_COLUMNS, Columns
from mindspeed_rl_port.data.examples import Demonstration, Pair, Prompt
from mindspeed_rl_port.data.sources import Row, read_rows
from mindspeed_rl_port.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

Example = TypeVar("Example", Prompt, Demonstration, Pair)

_COMPARE_WITH_LABEL = set(VERIFIER_NAMES) - {"format", "strict_format", "step"}


@dataclass(frozen=True)
class Splits(Generic[Example]):
    train: list[Example]
    valid: list[Example]
    notices: list[str]  # for the user: rows dropped, cut or unused


@dataclass(frozen=True)
class _Kind(Generic[Example]):
    build: Callable[[Columns, ChatFormat], Example]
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

    def build(columns: Columns, chat: ChatFormat) -> Prompt:
        text, ids = chat.prompt(columns.prompt())
        return Prompt(ids, text, columns.label(needs_label), columns.values)

    def fit(prompt: Prompt) -> Prompt | None:
        if len(prompt.ids) >= limit:
            return None
        if len(prompt.ids) <= kept:
            return prompt
        ids = prompt.ids[:kept]
        return replace(prompt, ids=ids, text=str(tokenizer.decode(ids.tolist())))

    why_dropped = f"the prompt has {limit} tokens or more (rl_config.max_prompt_length)"
    why_cut = f"the prompt keeps only its first {kept} tokens (seq_length)"
    return _load(config, tokenizer, _Kind(build, fit, why_dropped, why_cut))


def load_demonstrations(config: Config, tokenizer: "Tokenizer") -> Splits[Demonstration]:
    limit = config.max_sample_tokens

    def build(columns: Columns, chat: ChatFormat) -> Demonstration:
        return chat.demonstration(columns.demonstration())

    def fit(example: Demonstration) -> Demonstration | None:
        room = limit - len(example.prompt)
        if room < 1:
            return None
        if len(example.response) <= room:
            return example
        end = np.flatnonzero(example.scored[:room])[-1] + 1
        return Demonstration(example.prompt, example.response[:end], example.scored[:end])

    return _load(config, tokenizer, _Kind(build, fit, *_offline_reasons(limit)))


def load_pairs(config: Config, tokenizer: "Tokenizer") -> Splits[Pair]:
    limit = config.max_sample_tokens

    def build(columns: Columns, chat: ChatFormat) -> Pair:
        prompt, chosen, rejected = columns.pair()
        return Pair(chat.prompt(prompt)[1], chat.reply(chosen), chat.reply(rejected))

    def fit(pair: Pair) -> Pair | None:
        room = limit - len(pair.prompt)
        if room < 1:
            return None
        if max(len(pair.chosen), len(pair.rejected)) <= room:
            return pair
        return Pair(pair.prompt, pair.chosen[:room], pair.rejected[:room])

    return _load(config, tokenizer, _Kind(build, fit, *_offline_reasons(limit)))


def _offline_reasons(limit: int) -> tuple[str, str]:
    return (
        f"the prompt leaves no room for a response in {limit} tokens (seq_length)",
        f"a response loses its end, to fit {limit} tokens with its prompt (seq_length)",
    )


def _load(config: Config, tokenizer: "Tokenizer", kind: _Kind[Example]) -> Splits[Example]:
    run = config.actor
    notices: list[str] = []
    own, rendered = ChatFormat(tokenizer, run.prompt_type != "empty"), ChatFormat(tokenizer, False)

    def fitted(rows: Sequence[Row], tally: Counter[str]) -> Iterator[Example]:
        for row in rows:
            map_keys, chat = ({}, rendered) if row.generated else (run.map_keys, own)
            try:
                whole = kind.build(Columns(row.values, map_keys), chat)
            except UserError as error:
                raise UserError(f"{row.place}: {error}") from None
            example = kind.fit(whole)
            tally.update(read=1, dropped=example is None, cut=example is not None and example is not whole)
            if example is not None:
                yield example

    def examples(rows: Sequence[Row], source: str, use: str, most: int | None) -> list[Example]:
        tally: Counter[str] = Counter()
        kept = list(islice(fitted(rows, tally), most))
        if rows and not kept:
            raise UserError(f"{source}: no {use} row is left: in each, {kind.why_dropped}. Raise that limit.")
        for action, why in (("dropped", kind.why_dropped), ("cut", kind.why_cut)):
            if tally[action]:
                notices.append(f"{source}: {action} {tally[action]:d} of {tally['read']} {use} rows: {why}.")
        return kept

    train, valid = _divide(config, notices)
    most_valid = None if run.eval_iters is None else run.eval_iters * run.global_batch_size
    return Splits(
        examples(train, run.data_path, "training", None),
        examples(valid, run.valid_data_path or run.data_path, "validation", most_valid),
        notices,
    )


def _divide(config: Config, notices: list[str]) -> tuple[list[Row], list[Row]]:
    """The training and validation rows. `split` cuts in file order, before any row is dropped."""
    run = config.actor
    rows = _read(run.data_path, config)
    weights = list(accumulate(run.split or (1,)))
    first, second = (round(len(rows) * weight / weights[-1]) for weight in [*weights, weights[-1]][:2])
    train, valid = rows[:first], rows[first:second]
    if not train:
        raise UserError(
            f"{run.data_path}: split leaves none of its {len(rows)} rows for training. Change it."
        )
    if not valid and run.split and any(run.split[1:2]) and not run.valid_data_path:
        notices.append(f"{run.data_path}: split's validation share of {len(rows)} rows rounds to none.")
    if run.eval_iters == 0:
        valid = []
    unused = len(rows) - len(train) - (0 if run.valid_data_path else len(valid))
    if unused:
        notices.append(f"{run.data_path}: split leaves {unused} of {len(rows)} rows unused.")
    if run.valid_data_path and run.eval_iters != 0:
        valid = _read(run.valid_data_path, config)
        if valid[0].generated and not train[0].generated:
            notices.append(
                f"Evaluation uses {run.valid_data_path}. Set valid_data_path to use your own data."
            )
    return train, valid


def _read(source: str, config: Config) -> list[Row]:
    run = config.actor
    if unknown := sorted(set(run.map_keys) - set(USUAL_COLUMNS)):
        raise UserError(f"map_keys has no key '{unknown[0]}'. Its keys are {', '.join(USUAL_COLUMNS)}.")
    rows = list(read_rows(source))
    if not rows:
        raise UserError(f"{source} has no rows. Name a file with data in it.")
    present = {column for row in rows for column in row.values}
    # As an additional key, `labels` stands for the answer, whatever its column is called.
    named = [("dataset_additional_keys", key) for key in run.dataset_additional_keys if key != "labels"]
    named += [(f"map_keys.{key}", column) for key, column in run.map_keys.items() if column]
    for setting, column in named:
        if column not in present and not rows[0].generated:
            raise UserError(
                f"{source} has no column '{column}', which {setting} names. "
                f"It has {', '.join(sorted(present))}."
            )
    return rows
