"""From rows to examples of any length. Training and preprocessing both start here."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.data.chat import ChatFormat, with_date
from mindspeed_rl_port.data.columns import Columns
from mindspeed_rl_port.data.examples import Demonstration, Pair, Prompt, Tokenizer
from mindspeed_rl_port.data.row_reader import Reading, RowKind, RowReader
from mindspeed_rl_port.data.row_source import Row, with_progress
from mindspeed_rl_port.data.templates import prompt_format
from mindspeed_rl_port.errors import UserError

Built = TypeVar("Built")
MOST_DEPTH = 64  # of a row that verifiers get


class ExampleBuilder(RowReader):
    def __init__(
        self, tokenizer: Tokenizer, settings: RowSettings, kind: RowKind, reading: Reading | None = None
    ) -> None:
        super().__init__(tokenizer, settings, kind, reading)
        self._own_format = prompt_format(tokenizer, settings, self.reading.now)
        self._plain_format = ChatFormat(tokenizer, False)

    def fingerprint(self) -> list[object] | None:
        """All that decides the tokens, besides the files and the code. None if that cannot be known."""
        tokenizer, templates = self.tokenizer, self.tokenizer.chat_template or ""
        templates = list(templates.values()) if isinstance(templates, dict) else [templates]
        dated = [with_date(template, self.reading.now) for template in templates]
        is_stock = type(tokenizer).__module__.startswith("transformers.") and tokenizer.is_fast
        if not is_stock or any(re.search(r"strftime_now(?!\s+is\b)", template) for template in dated):
            return None
        state = [type(tokenizer), vars(tokenizer), tokenizer.backend_tokenizer.to_str()]
        return [ascii(state), dated, self._settings, self._kind, self.reading.every_row]

    def example(self, row: Row) -> Any:
        return {"pair": self.pair, "demonstration": self.demonstration}.get(self._kind, self.prompt)(row)

    def prompt(self, row: Row) -> Prompt:
        needs_label = self._kind == "labelled prompt"
        if row.origin == "tokenised":
            return self.fields.prompt(row.values, needs_label)
        columns, chat = self.read(row)
        _check_depth(row.values, MOST_DEPTH)
        text, ids = chat.prompt(messages := columns.prompt())
        return Prompt(ids, text, columns.label(needs_label), dict(row.values), messages, row.place)

    def demonstration(self, row: Row) -> Demonstration:
        if row.origin == "tokenised":
            return self.fields.demonstration(row.values)
        columns, chat = self.read(row)
        return chat.demonstration(columns.demonstration())

    def pair(self, row: Row) -> Pair:
        if row.origin == "tokenised":
            return self.fields.pair(row.values)
        columns, chat = self.read(row)
        prompt, chosen, rejected = columns.pair()
        return Pair(chat.prompt(prompt)[1], chat.reply(chosen), chat.reply(rejected))

    def read(self, row: Row) -> tuple[Columns, ChatFormat]:
        return self.columns(row), self._plain_format if row.origin == "generated" else self._own_format


def build_each(rows: Iterable[Row], build: Callable[[Row], Built]) -> Iterator[Built]:
    for row in with_progress(rows, "Tokenised"):
        try:
            yield build(row)
        except UserError as error:
            raise UserError(f"{row.place}: {error}") from None


def _check_depth(value: dict | list, levels: int) -> None:
    if not levels:
        raise UserError(f"the row is nested past the limit of {MOST_DEPTH} levels.")
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            _check_depth(item, levels - 1)
