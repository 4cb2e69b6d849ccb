"""Says which columns of a data set were used, and which likely ones were passed over."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from mindspeed_rl_port.data.cells import folded
from mindspeed_rl_port.data.column_choice import LABEL_COLUMNS, USUAL_COLUMNS, Choice
from mindspeed_rl_port.data.examples import RowKind
from mindspeed_rl_port.data.summary import some_of
from mindspeed_rl_port.errors import Note

_ALWAYS_READ = ("tools", "functions", "chat_template_kwargs", "data_source")
_MEDIA = re.compile(
    r"(.*_)?(image|img|picture|video|audio)s?(_?\d+|_(url|path|file|byte)s?)?|multi_modal_data"
)
_IN_PROMPTS = re.compile(
    r"(context|passage|paragraph|document|article|choice|option|instruction|hint|table)s?|text"
    r"|(choice|option)_?[a-e0-4]|[a-e]|background|evidence|schema|starter_code|chat_history|(system|user)_.*"
)
_IN_REPLIES = re.compile(
    r"reasoning(_content)?|thinking|thoughts?|rationale|explanation|(.*_)?cot|tool_calls|(is_)?correct"
)


@dataclass
class FileColumns:
    choice: Choice
    used: Counter[tuple[str, str]] = field(default_factory=Counter)  # rows, by `map_keys` key and column


def describe_columns(name: str, files: Mapping[str, FileColumns], kind: RowKind, note: Note) -> list[str]:
    """Files that are read alike, as shards are, share their lines."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for file, columns in files.items():
        alike.setdefault(_lines(columns, kind), []).append(file)
    summary = []
    for lines, paths in alike.items():
        if paths != [name]:
            summary.append(f"  from {some_of(paths, 3)}")
        summary += [f"  {line}" for line in lines]
    _warn(name, list(files.values()), note)
    return summary


def _lines(columns: FileColumns, kind: RowKind) -> tuple[str, ...]:
    survey = columns.choice.survey
    by_key: dict[str, list[str]] = {}
    for key, column in sorted(columns.used, key=lambda use: list(USUAL_COLUMNS).index(use[0])):
        shown = "label" if key == "response" and kind.endswith("prompt") else key
        form = " (messages saved as text)" * columns.choice.holds_saved_messages(key, column)
        by_key.setdefault(shown, []).append(f"{survey.names.get(folded(column), column)!r}{form}")
    by_key |= {name: [repr(survey.names[name])] for name in _ALWAYS_READ if survey.filled[name]}
    lines = [f"columns: {', '.join(f'{key} = ' + ' or '.join(names) for key, names in by_key.items())}"]

    read = {folded(column) for _, column in columns.used} | set(_ALWAYS_READ)
    read |= {name for name in survey.filled if {name.partition(".")[0], *_inner(name, read)} & read}
    unread = [name for name in survey.filled if name not in read]
    likely = [name for name in unread if _is_likely(name, kind)]
    if likely:
        names = some_of([repr(survey.names[name]) for name in likely], len(likely))
        lines.append(f"passed over: {names}. To use one, name it in map_keys, or write it into the prompt")
    if others := [repr(survey.names[name]) for name in unread if name not in likely]:
        lines.append(f"{'only for verifiers' if kind.endswith('prompt') else 'not used'}: {some_of(others)}")
    return tuple(lines)


def _inner(column: str, names: set[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{column}.")]


def _is_likely(name: str, kind: RowKind) -> bool:
    keys = [
        "prompt",
        "query",
        "system",
        "history",
        *(["response", "keep"] if kind == "demonstration" else []),
    ]
    return bool(
        any(name in USUAL_COLUMNS[key] for key in keys)
        or _IN_PROMPTS.fullmatch(name)
        or (kind != "pair" and name in LABEL_COLUMNS)
        or (kind == "demonstration" and _IN_REPLIES.fullmatch(name))
    )


def _warn(name: str, files: list[FileColumns], note: Note) -> None:
    surveys = [file.choice.survey for file in files]
    filled, rows = (
        sum((survey.filled for survey in surveys), Counter()),
        sum(survey.rows for survey in surveys),
    )
    for column in filter(_MEDIA.fullmatch, filled):
        note(
            f"{name}: {filled[column]} of {rows} rows have something in '{column}', which the model will not "
            "see, since it reads only text. Remove the rows whose prompts need it."
        )
    for file in files:
        for key, column in file.used:
            forms = file.choice.survey.forms(column) & {"lookalike", "saved messages"}
            if forms and key != "history" and not file.choice.holds_saved_messages(key, column):
                note(f"{name}: some cells of '{column}' begin like messages in JSON, and are read as text.")
