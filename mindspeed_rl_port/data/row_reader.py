"""From a data path to the rows that a run uses, and their columns."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain

from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.data.cells import Cells, EmptyError, folded
from mindspeed_rl_port.data.column_choice import LABEL_COLUMNS, USUAL_COLUMNS, Survey, choose
from mindspeed_rl_port.data.column_report import FileColumns, describe_columns, media_columns
from mindspeed_rl_port.data.columns import Columns
from mindspeed_rl_port.data.examples import RowKind, Tokenizer
from mindspeed_rl_port.data.messages import Message, has_text
from mindspeed_rl_port.data.row_source import Row, RowSource
from mindspeed_rl_port.data.selection import Selection
from mindspeed_rl_port.data.tokenised import PAIR_FIELDS, SEQUENCE_FIELDS, FieldFormat
from mindspeed_rl_port.errors import UserError

_TOTAL = re.compile(r"(?i)((grand |sub)?totals?|合计|总计):?")


@dataclass(frozen=True)
class Reading:
    """What decides the examples besides the files and the settings. A run keeps it from its first start."""

    now: datetime = field(default_factory=lambda: datetime.now())
    every_row: bool = False  # copies and empty rows too, as in a run that began before they were dropped


class RowReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: RowSettings,
        kind: RowKind,
        reading: Reading | None = None,
        needs_prompt: bool = True,  # false where an environment's `reset` may give it
    ) -> None:
        self._needs_prompt = needs_prompt
        reading = reading or Reading()
        if unknown := [key for key, name in settings.map_keys.items() if name and key not in USUAL_COLUMNS]:
            raise UserError(f"map_keys has no key '{unknown[0]}'. Its keys are {', '.join(USUAL_COLUMNS)}.")
        self.summary: list[str] = []  # the files and columns that are used
        self.notices: list[str] = []
        self.media: list[str] = []  # the columns that hold images, video or audio
        self._files: dict[str, FileColumns] = {}
        self._unlabelled: Counter[str] = Counter()  # rows of the data set being selected, by label column
        self._mapped_among: dict[str, str] = {}  # the columns of all data sets that map_keys may apply to
        self.fields = FieldFormat(tokenizer)
        self.tokenizer, self.reading, self._settings, self._kind = tokenizer, reading, settings, kind

    def find(self, name: str, held_out: bool = False) -> RowSource:
        """The files behind a data path. None of them is read yet."""
        settings = self._settings
        columns = chain(*USUAL_COLUMNS.values(), LABEL_COLUMNS, settings.dataset_additional_keys)
        known = {folded(column) for column in (*columns, *settings.map_keys.values()) if column}
        source = RowSource(name, known, self.note, held_out)
        own = PAIR_FIELDS if self._kind == "pair" else SEQUENCE_FIELDS
        wanted = {*own, *settings.dataset_additional_keys}
        source.fields = {key: file for key, file in source.fields.items() if key in wanted} or source.fields
        return source

    def select(self, source: RowSource, use: str = "Data", is_listed: bool = False) -> Selection:
        """The rows to use. A broken file shows here, before the slow work of tokenising.

        A data set that `is_listed` among others need not have the columns that `map_keys` names for those.
        """
        settings, is_old_run = self._settings, self.reading.every_row
        map_keys = {} if source.is_generated or source.fields else dict(settings.map_keys)
        surveys: dict[str, Survey] = defaultdict(lambda: Survey(map_keys))
        fields = dict.fromkeys(source.fields)

        def survey(row: Row) -> None:
            surveys[row.file].add(fields or row.values)

        selection = Selection(source, survey, not is_old_run, settings.keep_duplicates)
        present = {name: spelled for found in surveys.values() for name, spelled in found.names.items()}
        # As an additional key, `labels` stands for the answer, whatever its column is called.
        for column in () if source.is_generated else settings.dataset_additional_keys:
            if column != "labels" and not _has(present, column):
                raise _no_column(source.name, column, "dataset_additional_keys", present)
        self._mapped_among |= present if map_keys else {}
        for key, column in list(map_keys.items()):
            if column and not _has(present, column):
                if not is_listed:
                    raise _no_column(source.name, column, f"map_keys.{key}", present)
                self.note(f"{source.name} has no column '{column}', so map_keys.{key} does not apply to it.")
                del map_keys[key]

        files = {file: FileColumns(choose(found, self._kind, is_old_run)) for file, found in surveys.items()}
        self._files |= files
        self._unlabelled.clear()
        selection.narrow(self._check)
        selection.report(self.note)
        for column, count in self._unlabelled.items():
            self.note(
                f"{source.name}: {count} of {selection.size} rows have no label in '{column}', so verifiers "
                'get "" for it. If your reward compares answers with the label, remove these rows.'
            )
        size = f"{selection.size:,} {'preprocessed ' * bool(fields)}row{'s' * (selection.size != 1)}"
        self.summary.append(f"{use}: {source.name}, {size}")
        if source.files:
            self.summary += describe_columns(source.name, files, self._kind, is_old_run, self.note)
            self.media += media_columns(source.name, files.values())
        return selection

    def check_map_keys(self) -> None:
        """Once all are selected: a column that none of the listed data sets has is a mistake."""
        for key, column in self._settings.map_keys.items():
            if column and self._mapped_among and not _has(self._mapped_among, column):
                raise _no_column("The data", column, f"map_keys.{key}", self._mapped_among)

    def columns(self, row: Row) -> Columns:
        """Of a row that `select` gave."""
        return Columns(row.values, self._files[row.file].choice)

    def _check(self, row: Row) -> None:
        """Raises EmptyError or UnwantedError, at a small part of the cost of building the row."""
        if row.origin == "tokenised":
            if not self.reading.every_row:
                self.fields.check_filled(row.values, self._kind == "labelled prompt")
            return
        columns = self.columns(row)
        try:
            columns.check_wanted()
            messages, replies = self._conversation(columns)
        finally:
            self._files[row.file].used.update(columns.used)
        asked = [m for m in messages if m["role"] != "system"] or messages
        if asked and not self.reading.every_row:
            if not any(map(has_text, asked)):
                if self._needs_prompt:
                    raise EmptyError("the prompt is empty. Fill it in or remove the row.")
                self.note(
                    "Some rows have no prompt, so theirs is the text that the environment's `reset` returns. "
                    "If a column holds it, name that column with map_keys.prompt."
                )
            if isinstance(row.values, Cells) and _TOTAL.fullmatch(str(asked[-1].get("content")).strip()):
                raise EmptyError("it holds the table's totals, and no prompt.")
        # Unlike a null or a blank cell, an empty string may be meant: it teaches the model to say nothing.
        if not all(map(has_text, replies)):
            self.note("Some replies are empty strings, and are trained on. Null ones would be dropped.")
        if self._kind == "prompt" and (label := columns.missing_label()):
            if not self.reading.every_row:
                columns.check_not_only_replied(label)
            self._unlabelled[label] += 1

    def _conversation(self, columns: Columns) -> tuple[list[Message], list[Message]]:
        """The messages that are given, and those that are learned."""
        if self._kind == "pair":
            messages, *replies = columns.pair()
            return messages, replies
        if self._kind == "demonstration":
            conversation = columns.demonstration()
            replies = [m for m in conversation if m["role"] == "assistant"]
            return [m for m in conversation if m["role"] != "assistant"], replies
        messages = columns.prompt(self._needs_prompt)
        if messages[-1]["role"] == "assistant" and columns.is_from_conversation():
            self.note(
                "Some conversations end with an assistant message, which the model is shown and continues. "
                "If these are finished replies, as in data for SFT, remove them."
            )
        if columns.label(self._kind == "labelled prompt").startswith('{"any_of": '):
            self.note("Some labels are lists. An answer is right if it matches any one of their items.")
        return messages, []

    def note(self, text: str) -> None:
        if text not in self.notices:  # a source is read more than once
            self.notices.append(text)


def _has(columns: dict[str, str], column: str) -> bool:
    return folded(column) in columns or folded(column.partition(".")[0]) in columns


def _no_column(data: str, column: str, key: str, columns: dict[str, str]) -> UserError:
    names = ", ".join(sorted(columns.values()))
    return UserError(f"{data} has no column '{column}', which {key} names. It has {names}.")
