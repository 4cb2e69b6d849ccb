"""Loads a run's training and validation examples, from its data sets or from the cache."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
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
from mindspeed_rl_port.data.examples import Example, Prompt, RowKind, Tokenizer, Totals
from mindspeed_rl_port.data.fitting import Fitting, Limits, limits_of
from mindspeed_rl_port.data.order import batch_indices, mixed_indices
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.data.row_source import Row, RowSource
from mindspeed_rl_port.data.source_names import name_files, source_of
from mindspeed_rl_port.data.summary import describe_example, describe_sources, describe_weights, some_of
from mindspeed_rl_port.errors import UserError


@dataclass(frozen=True)
class Splits:
    train: Sequence[Any]  # examples, all of one type. Those of each data set follow the one's before
    valid: Sequence[Any]
    sizes: list[int]  # how many of `train` each data set gave
    train_totals: Totals
    valid_totals: Totals
    summary: list[str]  # for the user: the files and columns that were used, and one row
    notices: list[str]  # for the user: rows dropped, cut or unused, and columns passed over

    @property
    def sources(self) -> list[str]:
        """Those of the training examples."""
        return list(self.train_totals.sources)

    @property
    def longest(self) -> int:
        return max(self.train_totals.longest, self.valid_totals.longest)

    def batch_at(self, position: int, config: Config) -> list[Any]:
        """The global_batch_size training examples that follow the first `position` of the run."""
        draw = position, config.run.global_batch_size, config.run.seed, not config.data.no_shuffle
        weights = config.data.data_weights
        rows = mixed_indices(self.sizes, weights, *draw) if weights else batch_indices(len(self.train), *draw)
        return [self.train[row] for row in rows]


def load_examples(config: Config, tokenizer: Tokenizer, reading: Reading | None = None) -> Splits:
    """The examples of the type that `config.algorithm` trains on. With no `data_path`, `train` is empty."""
    data, limits = config.data, limits_of(config)
    builder = ExampleBuilder(tokenizer, data, _row_kind(config), reading)
    own = [builder.find(path) for path in data.train_paths]
    held_out = [builder.find(path, True) for path in data.valid_paths if limits.most_valid != 0]
    names = name_files(own), name_files(held_out or own)
    uncached = len(builder.notices)  # those so far, such as that the hub is down, are of this start alone

    files = [source.all_files for source in own + held_out]
    files.append([Path(os.path.expanduser(data.prompt_type_path))] if data.prompt_type_path else [])
    fingerprint = builder.fingerprint()
    find_entry = partial(cache.entry_for, list(chain(*files)), [fingerprint, limits, files, names])
    entry = find_entry() if fingerprint else None
    if entry and (cached := cache.read(entry)):
        train, rest = cached
        return replace(rest, train=train, notices=builder.notices + rest.notices)

    train, rest = _Tokeniser(builder, data, limits, *names).splits(own, held_out)
    try:
        if entry and entry == find_entry():  # a file may have changed while it was read
            cache.write(entry, train, replace(rest, notices=builder.notices[uncached:]))
    except OSError as error:
        builder.note(f"Cannot cache the examples ({error}). Set MSRL_CACHE to another folder.")
    return replace(rest, train=train, notices=builder.notices)


def _row_kind(config: Config) -> RowKind:
    if not config.on_policy:
        return "pair" if config.algorithm == "dpo" else "demonstration"
    needs_label = config.rl.rule_reward and set(LABEL_VERIFIERS) & set(config.rl.verifier_function)
    return "labelled prompt" if needs_label else "prompt"


@dataclass(frozen=True)
class _Part:
    """The rows that one data set gives for training, or for validation."""

    name: str
    rows: Iterator[Row]
    fitting: Fitting


class _Tokeniser:
    """It is given only what the cache's key covers."""

    def __init__(
        self,
        builder: ExampleBuilder,
        data: DataConfig,
        limits: Limits,
        train_names: dict[str, str],
        valid_names: dict[str, str],
    ) -> None:
        self._builder, self._data, self._limits = builder, data, limits
        self._names = {"training": train_names, "validation": valid_names}
        # Rows that differ only in a column such as an id are no copies, but must not be on both sides either.
        is_split = data.split and data.split[1] and not data.valid_paths
        self._keeps_apart = is_split and not builder.reading.every_row
        self._trained: set[bytes] = set()

    def splits(self, own: list[RowSource], held_out: list[RowSource]) -> tuple[cache.StoredItems, Splits]:
        """The training examples, and all the rest."""
        builder, weights = self._builder, self._data.data_weights
        divided = [self._divide(source) for source in own]
        training, validation = [first for first, _ in divided], [second for _, second in divided]
        if held_out:
            validation = [
                self._part(source, builder.select(source, "Validation data").rows()) for source in held_out
            ]
        for source in held_out:
            if source.is_generated and not all(other.is_generated for other in own):
                builder.note(f"Evaluation uses {source.name}. Set valid_data_path to use your own data.")

        train_totals, valid_totals = Totals(), Totals()
        train = cache.StoredItems(train_totals.count(self._training(training)))
        valid = list(valid_totals.count(self._validation(validation)))
        sizes = [part.fitting.kept for part in training]
        summary = [
            *builder.summary,
            *describe_sources("training", train_totals.sources),
            *describe_sources("validation", valid_totals.sources),
            *(
                [describe_weights([part.name for part in training], sizes, weights)]
                if own and weights
                else []
            ),
        ]
        if examples := train or valid:
            summary += describe_example(examples[0], "training" if train else "validation", builder.tokenizer)
        return train, Splits((), valid, sizes, train_totals, valid_totals, summary, [])

    def _training(self, parts: list[_Part]) -> Iterator[Example]:
        for part in parts:
            yield from self._examples(part, "training")
            part.fitting.report(part.name, "training", self._builder.note)

    def _validation(self, parts: list[_Part]) -> list[Example]:
        """Under eval_iters the data sets take turns, so that the first does not use up the limit."""
        taken: list[list[Example]] = [[] for _ in parts]
        streams = {index: self._examples(part, "validation") for index, part in enumerate(parts)}
        room = self._limits.most_valid
        while streams and room != 0:
            for index, stream in list(streams.items())[:room]:
                if (example := next(stream, None)) is None:
                    del streams[index]
                else:
                    taken[index].append(example)
                    room = room and room - 1
        for part in parts:
            part.fitting.report(part.name, "validation", self._builder.note)
        valid = list(chain(*taken))
        kept = Counter(example.source for example in valid)
        left = Counter(self._source(row.values, row, "validation") for part in parts for row in part.rows)
        if left and len(whole := kept + left) > 1:
            counts = [
                f"{kept[name]} of {whole[name]} of {name}" for name in sorted(whole, key=kept.__getitem__)
            ]
            self._builder.note(
                f"eval_iters keeps {len(valid)} of {whole.total()} validation rows: {some_of(counts)}. "
                "Raise it, or unset it to evaluate every row."
            )
        return valid

    def _examples(self, part: _Part, use: str) -> Iterator[Example]:
        def build(row: Row) -> Any:
            example = self._builder.example(row)
            if isinstance(example, Prompt):  # preprocessed columns are text only here
                return replace(example, source=self._source(example.row, row, use), place=row.place)
            return replace(example, source=self._source(row.values, row, use))

        for whole in build_each(part.rows, build):
            if self._keeps_apart and use == "training":
                self._trained.add(_content(whole))
            elif self._keeps_apart and _content(whole) in self._trained:
                part.fitting.dropped["a training row has the same text"] += 1
                continue
            if (example := part.fitting.fit(whole)) is not None:
                yield example

    def _source(self, values: Mapping[str, Any], row: Row, use: str) -> str:
        return source_of(values, self._names[use][row.file])

    def _part(self, source: RowSource, rows: Iterator[Row]) -> _Part:
        builder = self._builder
        return _Part(source.name, rows, Fitting(self._limits, builder.tokenizer, builder.reading.every_row))

    def _divide(self, source: RowSource) -> tuple[_Part, _Part]:
        """The training and validation rows. `split` cuts in file order, before the length limits apply."""
        data, note, selection = self._data, self._builder.note, self._builder.select(source)
        size = selection.size
        weights = list(accumulate(map(Fraction, data.split or (1,))))
        first, second = (round(size * weight / weights[-1]) for weight in [*weights, weights[-1]][:2])
        if not first:
            raise UserError(f"{source.name}: split leaves none of its {size} rows for training. Change it.")
        if first == second and data.split and data.split[1] and not data.valid_paths:
            note(f"{source.name}: split's validation share of {size} rows rounds to none.")
        if self._limits.most_valid == 0 or data.valid_paths:
            second = first
        if second < size:
            note(f"{source.name}: split leaves {size - second} of {size} rows unused.")
        return self._part(source, selection.rows(0, first)), self._part(source, selection.rows(first, second))


def _content(example: Example) -> bytes:
    """What the model is given and judged by. With no label, a verifier may judge by any column."""
    parts: list[object] = [ids.tobytes() for ids in vars(example).values() if isinstance(ids, np.ndarray)]
    if isinstance(example, Prompt):
        parts.append(example.label or sorted(example.row.items()))
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()
