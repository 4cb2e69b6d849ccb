"""Says which columns of a data set were used, and which likely ones were passed over."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from mindspeed_rl_port.data.cells import folded
from mindspeed_rl_port.data.column_choice import (
    LABEL_COLUMNS,
    REPLY_COLUMNS,
    USUAL_COLUMNS,
    VAGUE_ANSWERS,
    Choice,
)
from mindspeed_rl_port.data.examples import RowKind
from mindspeed_rl_port.data.summary import some_of
from mindspeed_rl_port.errors import Note

_FOR_TEMPLATES = ("tools", "functions", "chat_template_kwargs")
_IN_PROMPTS = re.compile(
    r"(context|passage|paragraph|document|article|choice|option|ending|instruction|hint|table)s?|text"
    r"|(choice|option|op)_?[a-e0-4]|[a-e]|background|evidence|schema|starter_code|chat_history|(system|user)_.*"
)
_IN_REPLIES = re.compile(
    r"reasoning(_content)?|thinking|thoughts?|rationale|explanation|(.*_)?cot|tool_calls|(is_)?correct|kto_tag"
)


@dataclass
class FileColumns:
    choice: Choice
    used: set[tuple[str, str]] = field(default_factory=set)  # each `map_keys` key and column that a row read


def describe_columns(
    name: str, files: Mapping[str, FileColumns], kind: RowKind, is_old_run: bool, note: Note
) -> list[str]:
    """Files that are read alike, as shards are, share their lines."""
    by_name = ("data_source",) if is_old_run else (*_FOR_TEMPLATES, "data_source")
    alike: dict[tuple[str, ...], list[str]] = {}
    for file, columns in files.items():
        alike.setdefault(_lines(columns, kind, by_name), []).append(file)
    summary = []
    for lines, paths in alike.items():
        if paths != [name]:
            summary.append(f"  from {some_of(paths)}")
        summary += [f"  {line}" for line in lines]
    _warn(name, list(files.values()), note)
    for columns in files.values() if kind.endswith("prompt") else ():
        _warn_of_rival_labels(name, columns, note)
    return summary


def _lines(columns: FileColumns, kind: RowKind, by_name: tuple[str, ...]) -> tuple[str, ...]:
    """`by_name` are the columns that are always read, and have no key in `map_keys`."""
    survey = columns.choice.survey
    by_key: dict[str, list[str]] = {}
    for key, column in sorted(columns.used, key=lambda use: (list(USUAL_COLUMNS).index(use[0]), use[1])):
        shown = "label" if key == "response" and kind.endswith("prompt") else key
        form = " (messages saved as text)" * columns.choice.holds_saved_messages(key, column)
        by_key.setdefault(shown, []).append(f"{survey.names.get(folded(column), column)!r}{form}")
    by_key |= {name: [repr(survey.names[name])] for name in by_name if survey.filled[name]}
    lines = [f"columns: {', '.join(f'{key} = ' + ' or '.join(names) for key, names in by_key.items())}"]
    lines = lines if by_key else []  # an environment may give all of the prompt

    read = {folded(column) for _, column in columns.used} | set(by_name)
    outer = {name.partition(".")[0] for name in read}  # reward_model, for reward_model.ground_truth
    unread = [
        name for name in survey.filled if name not in read | outer and name.partition(".")[0] not in read
    ]
    likely = [name for name in unread if _is_likely(name, kind)]
    if likely:
        names = ", ".join(repr(survey.names[name]) for name in likely)
        lines.append(f"passed over: {names}. To use one, name it in map_keys, or write it into the prompt")
    if others := [repr(survey.names[name]) for name in unread if name not in likely]:
        lines.append(f"{'only for verifiers' if kind.endswith('prompt') else 'not used'}: {some_of(others)}")
    return tuple(lines)


def _is_likely(name: str, kind: RowKind) -> bool:
    likely = [name for key in ("prompt", "query", "system", "history") for name in USUAL_COLUMNS[key]]
    likely += _FOR_TEMPLATES if kind == "pair" else (*_FOR_TEMPLATES, *LABEL_COLUMNS)
    is_in_reply = kind == "demonstration" and _IN_REPLIES.fullmatch(name)
    return bool(name in likely or _IN_PROMPTS.fullmatch(name) or is_in_reply)


def _warn_of_rival_labels(name: str, columns: FileColumns, note: Note) -> None:
    """Between a reply's column and one with a vague name, the choice is a guess."""
    survey, used = columns.choice.survey, columns.choice.columns["response"]
    label = next(filter(survey.forms, used), "")
    rivals = REPLY_COLUMNS if label in VAGUE_ANSWERS else VAGUE_ANSWERS if label in REPLY_COLUMNS else ()
    unread = [rival for rival in filter(survey.forms, rivals) if rival not in columns.choice.columns["keep"]]
    if unread and "response" not in survey.map_keys:
        note(
            f"{name}: the right answers are taken from '{survey.names[label]}', but may be in "
            f"'{survey.names[unread[0]]}'. Name their column with map_keys.response."
        )


def media_columns(name: str, files: Collection[FileColumns]) -> list[str]:
    """A clause for each column that holds images, video or audio."""
    surveys = [file.choice.survey for file in files]
    counts, rows = (
        sum((survey.media for survey in surveys), Counter()),
        sum(survey.rows for survey in surveys),
    )
    return [
        f"{name}: {count} of {rows} rows have something in '{column}'" for column, count in counts.items()
    ]


def _warn(name: str, files: list[FileColumns], note: Note) -> None:
    for found in media_columns(name, files):
        note(
            f"{found}, which the model will not see, since it reads only text. "
            "Remove the rows whose prompts need it."
        )
    for file in files:
        for key, column in sorted(file.used):
            forms = file.choice.survey.forms(column) & {"lookalike", "saved messages"}
            if forms and key != "history" and not file.choice.holds_saved_messages(key, column):
                note(f"{name}: some cells of '{column}' begin like messages in JSON, and are read as text.")
