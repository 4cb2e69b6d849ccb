"""The names under which the rows of several data sets are told apart, as in `eval/score/SOURCE`."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from mindspeed_rl_port.config.references import References
from mindspeed_rl_port.data.cells import cell_text, folded, is_set
from mindspeed_rl_port.data.folders import hub_repository
from mindspeed_rl_port.data.row_source import RowSource
from mindspeed_rl_port.data.text import format_of

_NUMBERED = re.compile(r"(?P<stem>.*?)[-_. ]*(?:(?:part|shard|chunk)[-_]?)?(?P<number>\d+)(?:-of-\d+.*)?")
Spellings = tuple[str, ...]  # the names that one source might go by, the shortest first


class FileName(NamedTuple):
    """What a run's folder may say of a file. It names a variable, whose value may be a secret."""

    source: str  # of the rows that name none
    path: str


def source_of(row: Mapping[str, Any], otherwise: str) -> str:
    value = next((value for name, value in row.items() if folded(name) == "data_source"), None)
    is_name = isinstance(value, str | int | float) and is_set(value)
    return (is_name and cell_text(value, "data_source").strip()) or otherwise


def name_files(sets: Sequence[RowSource], references: References) -> dict[str, FileName]:
    """By each `Row.file`. Two sources that share a name get longer ones."""
    spellings, paths = {}, {}
    for rows in sets:
        written = "".join(text for (_, path), text in references.items() if path == rows.name)
        variables = re.findall(r"\$\{oc\.env:([^}]+)", written)
        for file, names in _spellings(rows).items():
            spellings[file], paths[file] = (
                _without_values(names, rows.name, file, variables) if variables else (names, file)
            )
    longer: dict[Spellings, Iterator[str]] = {
        names: chain(names, repeat(names[-1])) for names in spellings.values()
    }
    chosen = {names: next(rest) for names, rest in longer.items()}
    for _ in range(max(map(len, longer), default=0)):
        uses = Counter(chosen.values())
        chosen |= {names: next(longer[names]) for names, name in chosen.items() if uses[name] > 1}
    return {file: FileName(chosen[names], paths[file]) for file, names in spellings.items()}


def _hidden(text: str, variables: list[str]) -> str:
    """With `$NAME` for each value, as it is set or as a path spells it."""
    values = {os.environ[name]: name for name in variables if os.environ.get(name)}
    values |= {str(Path(os.path.expanduser(value))): name for value, name in values.items() if value != "."}
    pattern = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    return re.sub(pattern, lambda found: f"${values[found[0]]}", text) if values else text


def _without_values(names: Spellings, entry: str, file: str, variables: list[str]) -> tuple[Spellings, str]:
    """The names and the path that may be stored, of a file of this entry of `data_path`."""
    shown = _hidden(entry, variables)

    def public(path: str) -> str:
        hidden = _hidden(path, variables)  # unchanged if the value is a glob, a hub id or a folder's split
        return hidden if hidden != path else f"{shown}/{os.path.basename(path)}"

    known = f"{shown} {public(file)}"
    kept = [name for name in names if all(part in known for part in re.split("[/:]", name))]
    return (*kept, public(names[-1])), public(file)


def _spellings(rows: RowSource) -> dict[str, Spellings]:
    """A hub set is one source, and so are a folder's shards. Any other file is its own."""
    if rows.is_generated:
        return {rows.name: (rows.name.split(":")[1], rows.name)}
    if rows.fields:
        return {rows.name: _with_folders(re.sub(r"_packed_\w+_document\.(bin|idx)$", "", rows.name))}
    place, *parts = [rows.name] if os.path.exists(rows.name) else rows.name.rsplit(":", 2)
    is_hub, stems = hub_repository(rows.name), _stems(rows.files)
    if is_hub or (os.path.isdir(os.path.expanduser(place)) and len(set(stems.values())) == 1):
        names = _with_folders(f"/{place.partition('@')[0]}" if is_hub else place)
        split = [":".join([name, *parts[:count]]) for name in names for count in range(len(parts) + 1)]
        return dict.fromkeys(map(str, rows.files), (*split, rows.name))
    spellings = {}
    for file, stem in stems.items():
        whole = stem + str(file).removeprefix(_without_endings(file))  # only that tells a.csv from a.jsonl
        spellings[str(file)] = (*_with_folders(stem), os.path.basename(whole), whole)
    return spellings


def _without_endings(file: Path) -> str:
    plain = file.with_suffix("") if format_of(file.stem) else file  # a.jsonl.gz has two
    return str(plain.with_suffix("") if format_of(plain.name) else plain)


def _stems(files: Sequence[Path]) -> dict[Path, str]:
    """Each path without its endings. Files that are numbered from 0 or 1 are shards, and lose that too."""
    stems = {file: _without_endings(file) for file in files}
    numbered = {file: match for file, stem in stems.items() if (match := _NUMBERED.fullmatch(stem))}
    sizes = Counter(match["stem"] for match in numbered.values())
    sharded = {
        match["stem"]
        for match in numbered.values()
        if "-of-" in match[0][match.end("number") :] or (int(match["number"]) < 2 <= sizes[match["stem"]])
    }
    return stems | {file: match["stem"] for file, match in numbered.items() if match["stem"] in sharded}


def _with_folders(path: str) -> Spellings:
    parts = Path(os.path.abspath(os.path.expanduser(path))).parts[1:] or (path,)
    return tuple("/".join(parts[-count:]) for count in range(1, len(parts) + 1))
