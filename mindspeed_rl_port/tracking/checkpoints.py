"""A run's checkpoints as folders: written aside, published by one rename, and pruned last."""

import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindspeed_rl_port.errors import UserError

FORMAT = 1
FOLDER = "checkpoints"
STATE = "trainer.json"
_SCRATCH = ".msrl-scratch-"


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # holds a folder for each trained role
    iteration: int
    score: float | None  # of this iteration's evaluation; higher is better
    state: Mapping[str, Any]
    files: Mapping[str, int]  # what was written, with sizes


class DamagedError(UserError):
    """A checkpoint lacks a file, or a part of one."""


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        fields = json.loads((path / STATE).read_bytes())
        if fields["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer release. Upgrade to read it.")
        checkpoint = Checkpoint(path, fields["iteration"], fields["score"], fields["state"], fields["files"])
        for name, size in checkpoint.files.items():
            if (found := (path / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found} bytes, not {size}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(f"{path} is not a whole checkpoint ({error}).") from error
    return checkpoint


def list_checkpoints(run: Path) -> tuple[list[Checkpoint], list[str]]:
    """A run folder's whole checkpoints, oldest first, and what is wrong with the others."""
    whole, problems = [], []
    for path in sorted((run / FOLDER).glob("iter_*")):
        if re.fullmatch(r"iter_\d+", path.name):
            try:
                whole.append(open_checkpoint(path))
            except DamagedError as error:
                problems.append(str(error))
    return whole, problems


def find_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint that a path names, or the newest of the run that it names."""
    if (path / STATE).exists() or (path / "actor" / ".metadata").exists():
        return open_checkpoint(path)
    whole, _ = list_checkpoints(path)
    return whole[-1] if whole else None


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
    fields = {"format": FORMAT, "iteration": iteration, "score": score, "state": state, "files": files}
    (draft / STATE).write_text(json.dumps(fields, indent=1) + "\n")
    flush(*draft.rglob("*"), draft)
    target = draft.with_name(f"iter_{iteration:07d}")
    if target.exists():  # only a damaged one is ever written again
        names = (target.with_suffix(f".damaged{number}") for number in itertools.count(1))
        target.rename(next(name for name in names if not name.exists()))
    draft.rename(target)
    flush(target.parent)
    return open_checkpoint(target)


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


def flush(*paths: Path) -> None:
    """To the disk itself, so that a rename cannot outlive its files in a power cut."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # some network file systems cannot flush a folder
                raise
        finally:
            os.close(descriptor)


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
