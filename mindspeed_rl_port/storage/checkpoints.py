"""A run's checkpoints as folders: written aside, published by one rename, and pruned last."""

import itertools
import json
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.storage.files import DRAFT, flush, write_atomically

FORMAT = 4
FOLDER = "checkpoints"
STATE = "trainer.json"
TENSOR_FILES = ".distcp"  # the ranks sum these block by block, as they write and read them
_SCRATCH = ".msrl-scratch-"


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # holds a folder for each trained role
    iteration: int
    score: float | None  # of this iteration's evaluation; higher is better
    state: Mapping[str, Any]
    files: Mapping[str, int]  # what was written, with sizes
    checksums: Mapping[str, int]  # the CRC-32 of each file but those of tensors. Format 1 has none

    @property
    def size(self) -> int:
        return sum(self.files.values())

    @property
    def unfinished(self) -> bool:
        """Whether the run stopped before this iteration had been evaluated and recorded."""
        return "unfinished" in self.state.get("trainer", {})


class DamagedError(UserError):
    """A checkpoint lacks a file, or a file is not as it was written."""

    def __init__(self, message: str, checkpoint: Path | None = None) -> None:
        super().__init__(message)
        self.checkpoint = checkpoint


def open_checkpoint(path: Path) -> Checkpoint:
    """Checks the trainer's state and the other files' sizes, and reads nothing more."""
    try:
        fields = json.loads((path / STATE).read_bytes())
        if fields["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer release. Upgrade to read it.")
        has_checksum = fields["format"] != 1 or "checksum" in fields
        if has_checksum and fields.pop("checksum") != _state_checksum(fields):
            raise ValueError(f"{STATE} fails its checksum")
        stored = fields["iteration"], fields["score"], fields["state"], fields["files"]
        checkpoint = Checkpoint(path, *stored, fields.get("checksums", {}))
        for name, size in checkpoint.files.items():
            if Path(name).name.startswith(".") and not (path / name).exists():
                raise ValueError(f"{name} is missing: a copy with `*` leaves out such hidden files")
            if (found := (path / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found} bytes, not {size}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{STATE} is not JSON" if isinstance(error, json.JSONDecodeError | UnicodeError) else error
        raise _not_whole(path, cause) from error
    return checkpoint


def check_files(checkpoint: Checkpoint) -> None:
    """Reads all but the tensors."""
    try:
        for name, checksum in checkpoint.checksums.items():
            if _file_checksum(checkpoint.path / name) != checksum:
                raise _not_whole(checkpoint.path, f"{name} fails its checksum")
    except OSError as error:
        raise _not_whole(checkpoint.path, error) from error


def checkpoint_folders(run: Path) -> list[Path]:
    """Whole or not, oldest first."""
    return sorted(path for path in (run / FOLDER).glob("iter_*") if re.fullmatch(r"iter_\d+", path.name))


def list_checkpoints(run: Path) -> tuple[list[Checkpoint], list[str]]:
    """A run folder's whole checkpoints, oldest first, and what is wrong with the others."""
    whole, problems = [], []
    for path in checkpoint_folders(run):
        try:
            whole.append(open_checkpoint(path))
        except DamagedError as error:
            problems.append(str(error))
    return whole, problems


def find_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint that a path names, or the newest of the run that it names. A damaged one is refused."""
    if not ((path / STATE).exists() or (path / "actor" / ".metadata").exists()):
        folders = checkpoint_folders(path)  # other trainers name theirs like ours
        ours = [folder for folder in folders if (folder / STATE).exists() or (folder / "actor").exists()]
        if not ours:
            return None
        path = ours[-1]
    with refusing_damage():
        check_files(checkpoint := open_checkpoint(path))
    return checkpoint


@contextmanager
def refusing_damage() -> Iterator[None]:
    """For a checkpoint that the user named, so that no other may silently take its place."""
    try:
        yield
    except DamagedError as error:
        assert error.checkpoint
        run = error.checkpoint.parent.parent
        others = [path for path in checkpoint_folders(run) if path != error.checkpoint]
        instead = f", or name another, such as {others[-1]}" if others else ""
        raise UserError(f"{error} Copy it again{instead}.") from error


def set_damaged_aside(path: Path) -> Path:
    """Under its new name it is neither resumed nor pruned."""
    names = (path.with_suffix(f".damaged{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A new hidden folder, gone afterwards. Its name is its own, since a dead run's ranks may still write."""
    path = parent / f"{_SCRATCH}{secrets.token_hex(4)}"
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def clear_scratch(run: Path) -> None:
    """What a killed run left."""
    for path in (*run.glob(f"{_SCRATCH}*"), *(run / FOLDER).glob(f"{_SCRATCH}*")):
        shutil.rmtree(path, ignore_errors=True)


def publish(draft: Path, iteration: int, score: float | None, state: Mapping[str, Any]) -> Checkpoint:
    files = {name: (draft / name).stat().st_size for name in _files(draft)}
    checksums = {name: _file_checksum(draft / name) for name in files if not name.endswith(TENSOR_FILES)}
    (draft / STATE).write_bytes(_state_json(Checkpoint(draft, iteration, score, state, files, checksums)))
    flush(*draft.rglob("*"), draft)
    target = draft.with_name(f"iter_{iteration:07d}")
    if target.exists():  # only a damaged one is ever written again
        set_damaged_aside(target)
    draft.rename(target)
    flush(target.parent)
    return open_checkpoint(target)


def amend(checkpoint: Checkpoint, score: float | None, trainer: Mapping[str, Any]) -> Checkpoint:
    """Gives an unfinished checkpoint its evaluation, in one rename."""
    amended = replace(checkpoint, score=score, state={**checkpoint.state, "trainer": trainer})
    # A draft that was left inside the checkpoint would pass for a user's file, which prevents pruning.
    write_atomically(checkpoint.path / STATE, _state_json(amended), draft=checkpoint.path.with_name(DRAFT))
    flush(checkpoint.path)
    return open_checkpoint(checkpoint.path)


def best_checkpoint(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    """The earliest of equals, among those that were evaluated as the last one was."""
    first = checkpoints[-1].state.get("scores_from", 0) if checkpoints else 0
    scored = [each for each in checkpoints if each.score is not None and each.iteration >= first]
    return max(scored, key=lambda checkpoint: checkpoint.score or 0.0, default=None)


def prune(run: Path, keep: int) -> None:
    """Keeps the last `keep`, the best, and any that a user has put a file in."""
    whole, _ = list_checkpoints(run)
    best = best_checkpoint(whole)
    for checkpoint in whole[:-keep]:
        if checkpoint is not best and set(_files(checkpoint.path)) == {STATE, *checkpoint.files}:
            with scratch(checkpoint.path.parent) as trash:
                checkpoint.path.rename(trash / checkpoint.path.name)


def _not_whole(path: Path, cause: object) -> DamagedError:
    return DamagedError(f"{path} is not a whole checkpoint ({cause}).", path)


def _state_json(checkpoint: Checkpoint) -> bytes:
    fields = {"format": FORMAT} | {name: value for name, value in vars(checkpoint).items() if name != "path"}
    return json.dumps(fields | {"checksum": _state_checksum(fields)}, indent=1).encode() + b"\n"


def _state_checksum(fields: Mapping[str, Any]) -> int:
    """Of the values, so that other line ends or spacing are no damage."""
    return zlib.crc32(json.dumps(fields).encode())


def _file_checksum(file: Path) -> int:
    return zlib.crc32(file.read_bytes())


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
