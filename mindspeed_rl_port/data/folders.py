"""Finds the files behind a file's path, a glob, or `PLACE[:SUBSET][:SPLIT]` with a folder or a hub id.

Only a card and data files are fetched: a data set's loading script is never run.
"""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mindspeed_rl_port.data import hub, indexed, splits
from mindspeed_rl_port.data.text import SUFFIXES, format_of
from mindspeed_rl_port.errors import Note, UserError

_NOT_DATA = re.compile(
    r"(?i)readme.*|licen[sc]e.*|(state|dataset_(infos?|dict))\.json|cache-\w+\.arrow|thumbs\.db"
)
_PARQUET_BRANCH = "refs/convert/parquet"  # the hub's own conversion, as SUBSET/SPLIT/0000.parquet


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
        _, names = _hub_listing(pinned, note)
        if "@" not in repository and not any(map(format_of, names)):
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
        matches = sorted(glob.glob(os.path.expanduser(source), recursive=True))
        if names := [name for name in matches if os.path.isfile(name) and _may_be_data(Path(name).name)]:
            shared = os.path.commonpath(names)
            if len(kinds := {splits.kind_of(name.removeprefix(shared)) for name in names}) > 1:
                note(f"{source} matches files of the splits {', '.join(sorted(kinds))}, and all are read.")
            return list(map(Path, names))
        raise UserError(
            f"There is no {Path(source).absolute()}. Name a file ({SUFFIXES}), a folder or glob of them, "
            "a hub id or the prefix of preprocessed .bin/.idx files."
            + " Write a list as [a,b]."
            * ("," in source)
        )
    # In a user's own folder, an unknown file may be part of the data, so it is refused later, not skipped.
    names = _listing(path)
    catalogue = splits.by_card(path, names) or splits.by_name(names)
    return [path / name for name in splits.choose(catalogue, place, wanted, held_out, note)]


def _hub_files(repository: str, wanted: list[str], held_out: bool, note: Note) -> list[Path]:
    pinned = pin_data_set(repository, note)
    with _from_hub(repository):
        folder, names = _hub_listing(pinned, note)
        data = list(filter(format_of, names))
        catalogue = splits.by_card(folder, names) or splits.as_converted(data) or splits.by_name(data)
        chosen = splits.choose(catalogue, repository, wanted, held_out, note)
        hub.download(pinned, "dataset", list(map(glob.escape, chosen)))
    return [folder / name for name in chosen]


def _hub_listing(pinned: str, note: Note) -> tuple[Path, list[str]]:
    """The folder in the cache, with the card in it, and the names that may be data."""
    folder = hub.download(pinned, "dataset", ["README.md"])
    if (names := hub.cached_listing(pinned, "dataset")) is None:
        note(f"The cache does not list the files of {pinned}, so any that were never fetched go unnoticed.")
        return folder, _listing(folder)
    return folder, sorted(filter(_may_be_data, names))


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
    return sorted(filter(_may_be_data, names))


def _may_be_data(name: str) -> bool:
    parts = name.split("/")
    return not any(part.startswith((".", "_", "~$")) for part in parts) and not _NOT_DATA.fullmatch(parts[-1])
