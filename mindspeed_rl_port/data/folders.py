"""Finds the files behind `PLACE[:SUBSET][:SPLIT]`, where PLACE is a file, a folder or a hub id.

Only a card and data files are fetched: a data set's loading script is never run.
"""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from fsspec.utils import glob_translate

from mindspeed_rl_port.config import yaml_text
from mindspeed_rl_port.data import hub, indexed
from mindspeed_rl_port.data.text import Note
from mindspeed_rl_port.errors import UserError

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "CSV"),
    ".parquet": "parquet",
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
}
SUFFIXES = ", ".join(FORMATS)
_NOT_DATA = re.compile(
    r"(?i)readme.*|licen[sc]e.*|(state|dataset_(infos?|dict))\.json|cache-\w+\.arrow|thumbs\.db"
)
_SPLIT_WORD = re.compile(r"(?i)(?<![a-z])(?:(train(?:ing)?)|(val(?:id(?:ation)?)?|dev)|(test|eval))(?![a-z])")

_PARQUET_BRANCH = "refs/convert/parquet"  # the hub's own conversion, as SUBSET/SPLIT/0000.parquet

Catalogue = dict[str, dict[str, list[str]]]  # subset -> split -> file names


def format_of(name: str) -> str | None:
    return FORMATS.get(PurePosixPath(re.sub(r"\.gz(ip)?$", "", name.lower())).suffix)


def hub_repository(source: str) -> str | None:
    """The start of `source`, if that names a hub data set and nothing on disk."""
    place = source.rsplit(":", 2)[0]
    match = hub.REPOSITORY.fullmatch(place)
    is_id = match and "/" in match["name"] and not format_of(match["name"])
    with suppress(OSError):  # a folder that cannot be listed is local too
        if is_id and not (os.path.exists(place) or os.path.exists(source) or indexed.find_fields(source)):
            return place
    return None


def pin_data_set(repository: str, note: Note) -> str:
    """`owner/name@commit`. One that has only a script is read from the hub's conversion of it."""
    with _from_hub(repository):
        pinned = hub.pin(repository, "dataset", note)
        names = _hub_listing(pinned, note)
        if "@" not in repository and not any(_may_be_data(name) and format_of(name) for name in names):
            with suppress(hub.HubError):
                pinned = hub.pin(f"{repository}@{_PARQUET_BRANCH}", "dataset", note)
                note(f"{repository} holds no data file, so its branch {_PARQUET_BRANCH} is read.")
    return pinned


def find_files(source: str, held_out: bool, note: Note) -> list[Path]:
    """Where `source` names no split, `held_out` chooses one."""
    place, *wanted = [source] if os.path.exists(os.path.expanduser(source)) else source.rsplit(":", 2)
    path = Path(os.path.expanduser(place))
    if path.is_file() and not wanted:
        return [path]
    if hub_repository(source):
        return _hub_files(place, wanted, held_out, note)
    if not path.is_dir():
        raise UserError(
            f"There is no {Path(source).absolute()}. Name a file ({SUFFIXES}), a folder of them, a hub id "
            "or the prefix of preprocessed .bin/.idx files."
        )
    # In a user's own folder, an unknown file may be part of the data, so it is refused later, not skipped.
    names = sorted(filter(_may_be_data, _listing(path)))
    catalogue = _card_catalogue(path / "README.md", names) or _catalogue(names)
    return [path / name for name in _choose(catalogue, place, wanted, held_out, note)]


def _hub_files(repository: str, wanted: list[str], held_out: bool, note: Note) -> list[Path]:
    pinned = pin_data_set(repository, note)
    with _from_hub(repository):
        names = sorted(filter(_may_be_data, _hub_listing(pinned, note)))
        data = list(filter(format_of, names))
        card = hub.download(pinned, "dataset", ["README.md"]) / "README.md"
        catalogue = _card_catalogue(card, names) or _converted_catalogue(data) or _catalogue(data)
        chosen = _choose(catalogue, repository, wanted, held_out, note)
        folder = hub.download(pinned, "dataset", list(map(glob.escape, chosen)))
    return [folder / name for name in chosen]


def _hub_listing(pinned: str, note: Note) -> list[str]:
    folder = hub.download(pinned, "dataset", ["README.md"])
    if (names := hub.cached_listing(pinned, "dataset")) is None:
        note(f"The cache does not list the files of {pinned}, so any that were never fetched go unnoticed.")
        return _listing(folder)
    return names


@contextmanager
def _from_hub(repository: str) -> Iterator[None]:
    try:
        yield
    except hub.HubError as error:
        name = repository.partition("@")[0]
        raise UserError(
            f"There is no {Path(name).absolute()}, and the hub gives no data set {repository} ({error})."
        ) from None


def _listing(folder: Path) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    names = []
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = filter(_may_be_data, folders)
        names += [Path(parent, file).relative_to(folder).as_posix() for file in files]
    return names


def _may_be_data(name: str) -> bool:
    parts = name.split("/")
    return not any(part.startswith((".", "_", "~$")) for part in parts) and not _NOT_DATA.fullmatch(parts[-1])


def _catalogue(names: list[str]) -> Catalogue:
    catalogue: Catalogue = {}
    for name in names:
        split, subset = _split_and_subset(name)
        catalogue.setdefault(subset, {}).setdefault(split, []).append(name)
    return catalogue


def _split_and_subset(name: str) -> tuple[str, str]:
    """By file name: a word such as `test` gives the split, and the folders above it the subset."""
    word = _SPLIT_WORD.search(name)
    split = ("train", "validation", "test")[(word.lastindex or 1) - 1] if word else "train"
    return split, name[: word.start() if word else None].rpartition("/")[0] or "default"


def _converted_catalogue(names: list[str]) -> Catalogue:
    catalogue: Catalogue = {}
    for name in names:
        if not (match := re.fullmatch(r"([^/]+)/([^/]+?)(?:-part\d+)?/\d{4}\.parquet", name)):
            return {}
        catalogue.setdefault(match[1], {}).setdefault(match[2], []).append(name)
    return catalogue


def _card_catalogue(readme: Path, names: list[str]) -> Catalogue:
    """By the `configs` in a data set card's header. Empty if there are none that can be read."""
    text = readme.read_text("utf-8-sig", "replace") if readme.is_file() else ""
    header = re.match(r"(?s)\s*---\s*\n(.*?\n)---", text)
    block = re.search(r"(?m)^configs:.*\n(?:[ -].*\n)*", header[1] if header else "")
    catalogue: Catalogue = {}
    try:
        for config in yaml_text.parse(block[0], readme.name)["configs"] if block else ():
            splits = _card_splits(config, names)
            # A subset whose files are absent stays listed, so that another is never taken in its place.
            catalogue[str(config["config_name"])] = splits
            if config.get("default"):
                catalogue["default"] = splits
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, re.error):
        return {}
    return catalogue if any(catalogue.values()) else {}


def _card_splits(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    folder = PurePosixPath(config.get("data_dir") or "")
    splits: dict[str, list[str]] = {}
    if "data_dir" in config and not config.get("data_files"):
        for name in names:
            if format_of(name) and PurePosixPath(name).is_relative_to(folder):
                split, _ = _split_and_subset(str(PurePosixPath(name).relative_to(folder)))
                splits.setdefault(split, []).append(name)
        return splits
    for entry in _as_list(config["data_files"]):
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        patterns = [re.sub(r"\*\*(?=[^/])", "**/*", str(folder / path)) for path in _as_list(paths)]
        found = {name for p in patterns for name in filter(re.compile(glob_translate(p)).match, names)}
        # A file that is named outright stays listed, so that its absence is an error.
        found |= {pattern for pattern in patterns if not glob.has_magic(pattern) and format_of(pattern)}
        splits.setdefault(str(split), []).extend(sorted(found))
    return {split: files for split, files in splits.items() if not set(files).isdisjoint(names)}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _choose(catalogue: Catalogue, place: str, wanted: list[str], held_out: bool, note: Note) -> list[str]:
    if not catalogue:
        raise UserError(f"{place} holds no data file ({SUFFIXES}).")
    if len(wanted) < 2:
        wanted = [*wanted, ""] if wanted and wanted[0] in catalogue else ["", "".join(wanted)]
    subset = wanted[0] or (next(iter(catalogue)) if len(catalogue) == 1 else "default")
    if not catalogue.get(subset):
        names = [name for name in catalogue if catalogue[name]]
        raise UserError(f"{place} has the subsets {', '.join(names)}. Name one, as in {place}:{names[0]}.")
    splits = catalogue[subset]
    usual = [name for name in (("validation", "test") if held_out else ("train",)) if name in splits]
    split = wanted[1] or (usual[0] if usual else next(iter(splits)) if len(splits) == 1 else "")
    if split not in splits and (word := _SPLIT_WORD.fullmatch(split)):
        split = ("train", "validation", "test")[(word.lastindex or 1) - 1]
    if split not in splits:
        example = f"{place}:{subset}:{next(iter(splits))}"
        raise UserError(f"{place} has the splits {', '.join(splits)}. Name one, as in {example}.")
    unused = [f"the split {name}" for name in splits if name != split and not wanted[1]]
    unused += [f"the subset {name}" for name in catalogue if catalogue[name] is not splits and not wanted[0]]
    if unused or (not wanted[1] and held_out == (split == "train")):
        note(f"{place}: reading the split {split}{''.join(f', not {name}' for name in unused[:5])}.")
    chosen = splits[split]
    if (shards := re.search(r"\d-of-(\d+)", chosen[0])) and len(chosen) < int(shards[1]):
        note(f"{place}: only {len(chosen)} of its {int(shards[1])} shards are there.")
    return chosen
