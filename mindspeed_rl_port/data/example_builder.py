"""From rows to examples of any length. Training and preprocessing both start here."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.data.cells import is_filled
from mindspeed_rl_port.data.chat import ChatFormat
from mindspeed_rl_port.data.columns import Columns
from mindspeed_rl_port.data.conversation import (
    Conversation,
    MarkedError,
    UnwritableError,
    row_options,
    run_options,
)
from mindspeed_rl_port.data.examples import Demonstration, Pair, Prompt, RowKind, Tokenizer
from mindspeed_rl_port.data.messages import Message, with_standard_keys
from mindspeed_rl_port.data.row_reader import Reading, RowReader
from mindspeed_rl_port.data.row_source import Row, with_progress
from mindspeed_rl_port.data.selection import is_too_many
from mindspeed_rl_port.data.templates import prompt_format
from mindspeed_rl_port.data.tool_calls import without_nulls
from mindspeed_rl_port.data.writers import PlainWriter, with_date
from mindspeed_rl_port.errors import UserError

Built = TypeVar("Built")
MOST_DEPTH = 64  # of a row that verifiers get


@dataclass
class _Tally:
    notice: int  # its place among the notices
    first: str
    rows: int = 0


class ExampleBuilder(RowReader):
    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: RowSettings,
        kind: RowKind,
        reading: Reading | None = None,
        needs_prompt: bool = True,
    ) -> None:
        super().__init__(tokenizer, settings, kind, reading, needs_prompt)
        self._own_format = prompt_format(tokenizer, settings, self.reading)
        self._plain_format = ChatFormat(tokenizer, PlainWriter(tokenizer))
        self._options = run_options(settings)
        self._tallies: dict[str, _Tally] = {}

    def fingerprint(self) -> list[object] | None:
        """All that decides the tokens, besides the files and the code. None if that cannot be known."""
        tokenizer, templates = self.tokenizer, self.tokenizer.chat_template or ""
        templates = list(templates.values()) if isinstance(templates, dict) else [templates]
        dated = [with_date(template, self.reading.now) for template in templates]
        is_stock = type(tokenizer).__module__.startswith("transformers.") and tokenizer.is_fast
        if not is_stock or any(re.search(r"strftime_now(?!\s+is\b)", template) for template in dated):
            return None
        state = [type(tokenizer), vars(tokenizer), tokenizer.backend_tokenizer.to_str()]
        return [ascii(state), dated, self._settings, self._kind, self.reading.every_row, self._needs_prompt]

    def example(self, row: Row) -> Any:
        return {"pair": self.pair, "demonstration": self.demonstration}.get(self._kind, self.prompt)(row)

    def prompt(self, row: Row) -> Prompt:
        needs_label = self._kind == "labelled prompt"
        if row.origin == "tokenised":
            return self.fields.prompt(self._already_written(row), needs_label)
        columns = self.columns(row)
        _check_depth(row.values, MOST_DEPTH)
        with self._writing(row, columns, columns.prompt(self._needs_prompt)) as (chat, conversation):
            text, ids = chat.prompt(conversation)
        label, messages = columns.label(needs_label), conversation.messages
        return Prompt(ids, text, label, dict(row.values), messages, row.place, options=conversation.options)

    def demonstration(self, row: Row) -> Demonstration:
        if row.origin == "tokenised":
            return self.fields.demonstration(self._already_written(row))
        columns = self.columns(row)
        with self._writing(row, columns, columns.demonstration()) as (chat, conversation):
            return chat.demonstration(conversation)

    def pair(self, row: Row) -> Pair:
        if row.origin == "tokenised":
            return self.fields.pair(self._already_written(row))
        columns = self.columns(row)
        prompt, *replies = columns.pair()
        with self._writing(row, columns, [*prompt, *replies]) as (chat, conversation):
            *prompt, chosen, rejected = conversation.messages
            return chat.pair(conversation.of(prompt), chosen, rejected)

    @contextmanager
    def _writing(
        self, row: Row, columns: Columns, messages: list[Message]
    ) -> Iterator[tuple[ChatFormat, Conversation]]:
        """The row's format, and its conversation as that takes it. Counts what the format then finds."""
        if row.origin == "generated":
            self._already_written(row)
            chat, conversation = self._plain_format, Conversation(messages)
        else:
            chat, conversation = self._own_format, self._conversation_of(row, columns, messages)
        try:
            yield chat, chat.adapted(conversation)
        except UnwritableError as error:
            self._count("Dropped {}: ", error.cause, f"{row.place}{': ' * bool(error.detail)}{error.detail}")
            raise
        for finding in dict.fromkeys(conversation.findings):
            self._count("In {}, ", finding, row.place)

    def _conversation_of(self, row: Row, columns: Columns, messages: list[Message]) -> Conversation:
        system = self._settings.system_prompt
        if system and not any(message["role"] in ("system", "developer") for message in messages):
            messages = [{"role": "system", "content": system}, *messages]
        if self.reading.every_row:
            return Conversation(messages, self._options, as_released=True)
        tools = next(filter(is_filled, map(columns.cell, ("tools", "functions"))), None)
        keywords = columns.cell("chat_template_kwargs")
        if row.from_arrow:
            messages, keywords, tools = without_nulls([messages, keywords, tools])
        findings: list[str] = []
        options = self._options | row_options(keywords, tools, findings)
        return Conversation(list(map(with_standard_keys, messages)), options, findings)

    def _already_written(self, row: Row) -> dict[str, Any]:
        """The values of a preprocessed or built-in row, which no template is applied to."""
        for key in ("system_prompt", "chat_template_kwargs"):
            if getattr(self._settings, key):
                self._count(
                    "In {}, ", f"{key} has no effect, since the prompt is written already.", row.place
                )
        return row.values

    def _count(self, start: str, finding: str, place: str) -> None:
        """The notice is rewritten each time, since a caller may stop building at any row."""
        if finding not in self._tallies:
            self._tallies[finding] = _Tally(len(self.notices), place.removesuffix("."))
            self.notices.append("")
        tally = self._tallies[finding]
        tally.rows += 1
        rows = f"{tally.rows:,} row{'s' * (tally.rows > 1)}"
        self.notices[tally.notice] = f"{start.format(rows)}{finding} The first is {tally.first}."


def build_each(rows: Iterable[Row], build: Callable[[Row], Built]) -> Iterator[Built]:
    """Passes over the rows that the template cannot write, which the builder counts, unless many are such."""
    first_marked = first_unwritable = ""
    built = unwritable = 0
    for row in with_progress(rows, "Tokenised"):
        try:
            yield build(row)
            built += 1
        except MarkedError as error:
            first_marked = first_marked or f"{row.place}: {error}"
        except UnwritableError as error:
            unwritable += 1
            first_unwritable = first_unwritable or f"{row.place}: {error}"
        except UserError as error:
            raise UserError(f"{row.place}: {error}") from None
        except RecursionError:
            raise UserError(f"{row.place}: the row is nested too deeply.") from None
    rows_read = built + unwritable
    if is_too_many(unwritable, rows_read):
        raise UserError(
            f"{first_unwritable}\nThe template cannot write {unwritable:,} of {rows_read:,} rows, "
            "which is too many to drop. Mend or remove them, or use another template."
        )
    if first_marked and not built:
        raise UserError(f"{first_marked}\nNo other row is left. Unmark the replies that are to be learned.")


def _check_depth(value: dict | list, levels: int) -> None:
    if not levels:
        raise UserError(f"the row is nested past the limit of {MOST_DEPTH} levels.")
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            _check_depth(item, levels - 1)
