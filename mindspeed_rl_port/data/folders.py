"""Finds the files behind `PLACE[:SUBSET][:SPLIT]`, where PLACE is a file, a folder or a hub id.

Only a card and data files are fetched: a data set's loading script is never run.
"""

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from mindspeed_rl_port.config import yaml_text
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

Catalogue = dict[str, dict[str, list[str]]]  # subset -> split -> file names


def format_of(name: str) -> str | None:
    return FORMATS.get(PurePosixPath(re.sub(r"\.gz(ip)?$", "", name.lower())).suffix)


def find_files(source: str, held_out: bool, note: Note) -> list[Path]:
    """Where `source` names no split, `held_out` chooses one."""
    place, *wanted = [source] if os.path.exists(os.path.expanduser(source)) else source.rsplit(":", 2)
    path = Path(os.path.expanduser(place))
    fetch: Callable[[str], Path] = path.joinpath
    if path.is_file() and not wanted:
        return [path]
    if path.is_dir():
        names = _listing(path)
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", place) and not format_of(place):
        names, fetch = _hub_listing(place, note)
    else:
        raise UserError(
            f"There is no {Path(source).absolute()}. Name a file ({SUFFIXES}), a folder of them, a hub id "
            "or the prefix of preprocessed .bin/.idx files."
        )
    visible = sorted(name for name in names if _may_be_data(name))
    card = _card_catalogue(fetch("README.md"), visible) if "README.md" in names else {}
    # In a user's own folder, an unknown file may be part of the data, so it is refused later, not skipped.
    catalogue = card or _catalogue([name for name in visible if path.is_dir() or format_of(name)])
    if not catalogue:
        raise UserError(f"{place} holds no data file ({SUFFIXES}).")
    chosen = _choose(catalogue, place, wanted, held_out, note)
    if (shards := re.search(r"\d-of-(\d+)", chosen[0])) and len(chosen) < int(shards[1]):
        note(f"{source}: only {len(chosen)} of its {int(shards[1])} shards are there.")
    return [fetch(name) for name in chosen]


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


def _hub_listing(name: str, note: Note) -> tuple[list[str], Callable[[str], Path]]:
    import huggingface_hub as hub

    def unavailable(error: Exception) -> UserError:
        cause = str(error).strip().partition("\n")[0]
        return UserError(
            f"There is no {Path(name).absolute()}, and the hub gives no data set {name} ({cause})."
        )

    def fetch(file: str) -> Path:
        try:
            return Path(hub.hf_hub_download(name, file, repo_type="dataset"))
        except Exception as error:
            raise unavailable(error) from None

    try:
        return hub.list_repo_files(name, repo_type="dataset"), fetch
    except Exception as error:  # the client raises its own, its transport's and the system's errors
        cache = Path(hub.constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}")
        if not (cache / "refs" / "main").is_file():
            raise unavailable(error) from None
    snapshot = cache / "snapshots" / (cache / "refs" / "main").read_text().strip()
    note(f"The hub does not answer, so {name} comes from {snapshot}.")
    return _listing(snapshot), snapshot.joinpath


def _catalogue(names: list[str]) -> Catalogue:
    """By file name: a word such as `test` gives the split, and the folders above it the subset."""
    catalogue: Catalogue = {}
    for name in names:
        word = _SPLIT_WORD.search(name)
        split = ("train", "validation", "test")[(word.lastindex or 1) - 1] if word else "train"
        subset = name[: word.start() if word else None].rpartition("/")[0] or "default"
        catalogue.setdefault(subset, {}).setdefault(split, []).append(name)
    return catalogue


def _card_catalogue(readme: Path, names: list[str]) -> Catalogue:
    """By the `configs` in a data set card's header. Empty if there are none that can be read."""
    header = re.match(r"(?s)\s*---\s*\n(.*?\n)---", readme.read_text("utf-8-sig", "replace"))
    block = re.search(r"(?m)^configs:.*\n(?:[ -].*\n)*", header[1] if header else "")
    catalogue: Catalogue = {}
    try:
        for config in yaml_text.parse(block[0], readme.name)["configs"] if block else ():
            splits: dict[str, list[str]] = {}
            for entry in _as_list(config["data_files"]):
                split, patterns = (
                    (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
                )
                globs = [str(PurePosixPath(config.get("data_dir", ""), glob)) for glob in _as_list(patterns)]
                if found := [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]:
                    splits.setdefault(str(split), []).extend(found)
            # A subset whose files are absent stays listed, so that another is never taken in its place.
            catalogue[str(config["config_name"])] = splits
            if config.get("default"):
                catalogue["default"] = splits
    except (yaml.YAMLError, ValueError, KeyError, TypeError):
        return {}
    return catalogue if any(catalogue.values()) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _choose(catalogue: Catalogue, place: str, wanted: list[str], held_out: bool, note: Note) -> list[str]:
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
    return splits[split]
