"""Which files in a run folder a run wrote, and which are the user's. A marker file keeps the record."""

import itertools
import json
import math
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.storage.adapter_folder import ADAPTER_CONFIG, BASE_RECORD
from mindspeed_rl_port.storage.checkpoints import FOLDER, STATE, checkpoint_folders
from mindspeed_rl_port.storage.files import iteration_of, write_atomically
from mindspeed_rl_port.storage.lock import LOCK

FORMAT = 1
MARKER = ".msrl-run.json"
# Where a run may write. The marker lists those that it did; a match of any other belongs to the user.
PATTERNS = {
    "config": "config.yaml",
    "metrics": "metrics.jsonl",
    "rollouts": "rollouts/iter_*.jsonl",
    "failed": "rollouts/failed_*.jsonl",
    "eval": "eval/iter_*.jsonl",
    "tensorboard": "tensorboard/events.out.tfevents.*.msrl",
    "report": "report.html",
    "logs": "logs/*rank_[0-9]*.log",
    "hf": "hf",
    "adapter": "adapter",
    "checkpoints": f"{FOLDER}/iter_*",
}
EXPORTS = {
    "adapter": ADAPTER_CONFIG,
    "hf": "config.json",
}  # each with the file without which it does not load
EVALUATION_ONLY = "evaluation only"  # among what a marker lists as written, if no run trained here
_MODEL_FILES = ("config.json", "latest_checkpointed_iteration.txt")
OTHER_FOLDER = "set `megatron_training.save` to another folder."


class Marker(NamedTuple):
    written: Sequence[str] = ()  # keys of PATTERNS
    exported: int | None = None  # the iteration whose weights are in hf/ and adapter/
    hf_files: Sequence[str] = ()
    adapter_files: Sequence[str] = ()


class Ownership:
    """Refuses a folder in which a file of the user's stands where a run would write."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        found = self.find_files()
        ours = Marker([name for name, files in found.items() if files])
        self.marker = ours if self.is_unmarked_copy() else _read_marker(folder)
        for file in (file for name in PATTERNS if name not in self.marker.written for file in found[name]):
            # `msrl report` writes a page for any run, and a checkpoint is ours wherever it was copied from.
            is_report = file.name == "report.html" and self.marker.written
            if not (is_report or (file.is_dir() and (file / STATE).exists())):
                raise _in_the_way(file)

    def refuse_foreign_adapter(self) -> None:
        """For a run with LoRA. To any other, such a folder is one more of the user's."""
        folder = self._folder / "adapter"
        if not self.find_files()["adapter"] and (folder.is_file() or any(folder.glob("*"))):
            raise _in_the_way(folder)

    def find_files(self) -> dict[str, list[Path]]:
        """What matches each of PATTERNS, whoever wrote it."""
        found = {name: sorted(self._folder.glob(pattern)) for name, pattern in PATTERNS.items()}
        adapters = [folder for folder in found["adapter"] if (folder / BASE_RECORD).exists()]
        return found | {"checkpoints": checkpoint_folders(self._folder), "adapter": adapters}

    def refuse_to_lose(self, sources: Iterable[Path]) -> None:
        """What a run loads from must not be among the weights that it moves aside or replaces."""
        found = self.find_files()
        for source in (path.expanduser().resolve() for path in sources):
            # The run folder itself stands for its weights, unless it is also a model's folder.
            is_model = any((source / name).exists() for name in _MODEL_FILES)
            whole_run = source == self._folder.resolve() and not is_model
            for weights in (*found["hf"], *found["adapter"], *found["checkpoints"]):
                if whole_run or source.is_relative_to(weights.resolve()):
                    raise UserError(
                        f"This run loads from {weights}, which it would move aside or replace. "
                        "Set `megatron_training.save` to another folder."
                    )

    def is_unmarked_copy(self) -> bool:
        """`cp -r run/* new/` leaves out the marker. A run is then known by its checkpoints and metrics."""
        metrics = self._folder / "metrics.jsonl"
        if (self._folder / MARKER).exists() or not metrics.is_file():
            return False
        with metrics.open("rb") as lines:
            first = lines.readline()
        has_checkpoint = any((path / STATE).exists() for path in checkpoint_folders(self._folder))
        return has_checkpoint and (not first or iteration_of(first) < math.inf)

    def claim(self, *names: str) -> None:
        """Called before the write, so that a killed run's files are still known as ours."""
        if new := [name for name in names if name not in self.marker.written]:
            self.record(written=[*self.marker.written, *new])

    def disown_weights(self) -> None:
        written = [name for name in self.marker.written if name not in EXPORTS]
        self.record(written=written, exported=None, hf_files=(), adapter_files=())

    def record(self, **changes: Any) -> None:
        _write_marker(self._folder, marker := self.marker._replace(**changes))
        self.marker = marker

    def set_aside(self, moved: Sequence[Path], copied: Sequence[Path] = ()) -> Path:
        """Into a new `previous/<n>/`, which is a run folder in its turn."""
        numbered = (self._folder / "previous" / str(number) for number in itertools.count(1))
        aside = next(folder for folder in numbered if not folder.exists())
        aside.mkdir(parents=True)
        _write_marker(aside, self.marker)
        for file in (*copied, *moved):
            target = aside / file.relative_to(self._folder)
            target.parent.mkdir(exist_ok=True)
            if file in copied:
                shutil.copyfile(file, target)
            else:
                file.rename(target)
        return aside


def folder_for_evaluation(save: Path) -> Path:
    """`save`, unless that holds a run, or a file of the user's that would be overwritten."""
    is_occupied = any(any(save.glob(pattern)) for pattern in (*PATTERNS.values(), LOCK))
    has_weights = checkpoint_folders(save) or (save / "hf").exists()
    if not is_occupied or (not has_weights and EVALUATION_ONLY in _read_marker(save).written):
        return save
    numbered = (save / "evaluations" / str(number) for number in itertools.count(1))
    return next(folder for folder in numbered if not folder.exists())


def exported_iteration(folder: Path, kind: str = "hf") -> int | None:
    marker = _read_marker(folder) if (folder / kind / EXPORTS[kind]).exists() else Marker()
    return marker.exported if kind == "hf" or marker.adapter_files else None


def _in_the_way(file: Path) -> UserError:
    return UserError(
        f"{file} was not written by a run, and this run would overwrite it. Move it, or {OTHER_FOLDER}"
    )


def _read_marker(folder: Path) -> Marker:
    file = folder / MARKER
    if not file.exists():
        return Marker()
    try:
        marker = json.loads(file.read_bytes())
        if marker["format"] > FORMAT:
            raise UserError(f"{folder} was written by a newer release. Upgrade, or {OTHER_FOLDER}")
        hf_files, adapter_files = (list(marker.get(key, ())) for key in ("hf_files", "adapter_files"))
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in hf_files + adapter_files):
            raise ValueError("a file outside its folder")
        return Marker(list(marker["written"]), marker.get("exported"), hf_files, adapter_files)
    except (ValueError, KeyError, TypeError) as error:
        message = f"{file} is damaged, so the run's files cannot be told from yours: {OTHER_FOLDER}"
        raise UserError(message) from error


def _write_marker(folder: Path, marker: Marker) -> None:
    write_atomically(folder / MARKER, json.dumps({"format": FORMAT, **marker._asdict()}).encode() + b"\n")
