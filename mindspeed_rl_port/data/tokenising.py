"""From the rows of a run's data sets to its training and validation examples."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from mindspeed_rl_port.config.schema.data import DataConfig
from mindspeed_rl_port.data import cache
from mindspeed_rl_port.data.example_builder import ExampleBuilder, build_each
from mindspeed_rl_port.data.examples import Example, Prompt, Totals
from mindspeed_rl_port.data.fitting import Fitting, Limits
from mindspeed_rl_port.data.row_source import Row, RowSource
from mindspeed_rl_port.data.run_data import Splits
from mindspeed_rl_port.data.source_names import FileName, source_of
from mindspeed_rl_port.data.summary import describe_example, describe_sources, describe_weights, some_of
from mindspeed_rl_port.errors import Note, UserError


@dataclass(frozen=True)
class _Part:
    """The rows that one data set gives for training, or for validation."""

    name: str
    rows: Iterator[Row]
    fitting: Fitting


class Tokenising:
    """It is given only what the cache's key covers."""

    def __init__(
        self,
        builder: ExampleBuilder,
        data: DataConfig,
        limits: Limits,
        train_names: dict[str, FileName],
        valid_names: dict[str, FileName],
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
        _note_shared_files(own, held_out, builder.note)
        divided = [self._divide(source) for source in own]
        training, validation = [first for first, _ in divided], [second for _, second in divided]
        if held_out:
            selections = [builder.select(s, "Validation data", self._data.has_lists) for s in held_out]
            validation = list(map(self._part, held_out, (selection.rows() for selection in selections)))
        builder.check_map_keys()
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
        ]
        if own and weights:
            summary.append(describe_weights([part.name for part in training], sizes, weights))
        if examples := train or valid:
            summary += describe_example(examples[0], "training" if train else "validation", builder.tokenizer)
        return train, Splits((), valid, sizes, train_totals, valid_totals, summary, [], builder.media)

    def _training(self, parts: list[_Part]) -> Iterator[Example]:
        for part in parts:
            yield from self._examples(part, "training")
            part.fitting.report(part.name, "training", self._builder.note)
            if not part.fitting.kept:
                raise UserError(f"{part.name}: no training row is left.\n" + "\n".join(self._builder.notices))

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
                place = row.place.replace(row.file, self._names[use][row.file].path, 1)
                return replace(example, source=self._source(example.row, row, use), place=place)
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
        return source_of(values, self._names[use][row.file].source)

    def _part(self, source: RowSource, rows: Iterator[Row]) -> _Part:
        builder = self._builder
        return _Part(source.name, rows, Fitting(self._limits, builder.tokenizer, builder.reading.every_row))

    def _divide(self, source: RowSource) -> tuple[_Part, _Part]:
        """The training and validation rows. `split` cuts in file order, before the length limits apply."""
        data, note = self._data, self._builder.note
        selection = self._builder.select(source, is_listed=data.has_lists)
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


def _note_shared_files(own: list[RowSource], held_out: list[RowSource], note: Note) -> None:
    """As when a glob for training also matches the validation file."""
    sets = [("data_path", source) for source in own] + [("valid_data_path", source) for source in held_out]
    first: dict[Path, str] = {}
    for key, source in sets:
        files = [file.resolve() for file in source.files]
        if shared := [file for file in files if file in first]:
            names = some_of([file.name for file in shared], 3)
            note(f"The rows of {names} are read twice: for {first[shared[0]]} and for {key} {source.name}.")
        first = dict.fromkeys(files, f"{key} {source.name}") | first


def _content(example: Example) -> bytes:
    """What the model is given and judged by. With no label, a verifier may judge by any column."""
    parts: list[object] = [ids.tobytes() for ids in vars(example).values() if isinstance(ids, np.ndarray)]
    if isinstance(example, Prompt):
        parts.append(example.label or sorted(example.row.items()))
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()
