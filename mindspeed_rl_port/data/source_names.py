"""The names under which the rows of several data sets are told apart, as in `eval/score/SOURCE`."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from mindspeed_rl_port.data.cells import cell_text, folded, is_set
from mindspeed_rl_port.data.folders import hub_repository
from mindspeed_rl_port.data.row_source import RowSource
from mindspeed_rl_port.data.text import format_of

_NUMBERED = re.compile(r"(?P<stem>.*?)[-_. ]*(?:(?:part|shard|chunk)[-_]?)?(?P<number>\d+)(?:-of-\d+.*)?")
Spellings = tuple[str, ...]  # the names that one source might go by, the shortest first


def source_of(row: Mapping[str, Any], otherwise: str) -> str:
    value = next((value for name, value in row.items() if folded(name) == "data_source"), None)
    is_name = isinstance(value, str | int | float) and is_set(value)
    return (is_name and cell_text(value, "data_source").strip()) or otherwise


def name_files(sets: Sequence[RowSource]) -> dict[str, str]:
    """By each `Row.file`, the source of rows that name none. Two that share a name get longer ones."""
    spellings = {file: names for rows in sets for file, names in _spellings(rows).items()}
    longer: dict[Spellings, Iterator[str]] = {
        names: chain(names, repeat(names[-1])) for names in spellings.values()
    }
    chosen = {names: next(rest) for names, rest in longer.items()}
    for _ in range(max(map(len, longer), default=0)):
        uses = Counter(chosen.values())
        chosen |= {names: next(longer[names]) for names, name in chosen.items() if uses[name] > 1}
    return {file: chosen[names] for file, names in spellings.items()}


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
