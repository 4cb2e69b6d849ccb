"""The folder that a run writes. Nothing in it that a run did not write is changed."""

import itertools
import json
import math
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.storage.checkpoints import FOLDER as CHECKPOINTS
from mindspeed_rl_port.storage.checkpoints import (
    STATE,
    Checkpoint,
    DamagedError,
    amend,
    check_files,
    checkpoint_folders,
    clear_scratch,
    flush,
    list_checkpoints,
    open_checkpoint,
    prune,
    publish,
    refusing_damage,
    scratch,
    set_damaged_aside,
)
from mindspeed_rl_port.storage.full_disk import write_failure
from mindspeed_rl_port.storage.lock import hold_lock
from mindspeed_rl_port.tracking.curves import Curves

FORMAT = 1
MARKER = ".msrl-run.json"
# Where a run may write. The marker lists those that it did; a match of any other belongs to the user.
PATTERNS = {
    "config": "config.yaml",
    "metrics": "metrics.jsonl",
    "rollouts": "rollouts/iter_*.jsonl",
    "tensorboard": "tensorboard/events.out.tfevents.*.msrl",
    "report": "report.html",
    "logs": "logs/*rank_[0-9]*.log",
    "hf": "hf",
    "checkpoints": f"{CHECKPOINTS}/iter_*",
}
# JSON allows these raw, but many readers take them for line ends.
LINE_BREAK_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class RunFolder:
    """Opens `path` to resume its newest checkpoint, or else after moving an earlier run to `previous/<n>/`.

    `keep` lists where the run loads weights and tokenizers from, which must not be among the files that move.
    `accept` may refuse the checkpoint, before anything has changed. If it finds damage, the one before is
    tried. What the user should know goes to `note`, or without one to `notices`.
    """

    def __init__(
        self,
        path: str | Path,
        config_yaml: str,
        resume: Literal["auto", "never", "allow_changes"],
        tensorboard: bool,
        keep: Iterable[Path] = (),
        accept: Callable[[Checkpoint], None] = lambda checkpoint: None,
        note: Callable[[str], None] | None = None,
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        self.notices: list[str] = []
        self.checkpoint: Checkpoint | None = None  # the newest
        self._note, self._accept = note or self.notices.append, accept
        self._config = config_yaml.encode()
        self._curves = Curves(self.path / "tensorboard") if tensorboard else None
        self._failing: set[str] = set()
        try:
            with ExitStack() as cleanup:
                self.path.mkdir(parents=True, exist_ok=True)
                self._refuse_foreign_files(self._earlier_marker().written)
                cleanup.enter_context(hold_lock(self.path, self._note))
                self._marker = self._earlier_marker()  # now that no other run can change it
                self._refuse_to_lose(keep)
                if resume != "never" and checkpoint_folders(self.path):
                    self._resume(damaged=[])
                else:
                    self._set_earlier_run_aside(resume)
                clear_scratch(self.path)
                self._claim("config", "metrics", "report", "logs", *(["tensorboard"] if tensorboard else []))
                _replace(self.path / "config.yaml", self._config)
                self.rewind()
                self._cleanup = cleanup.pop_all()
        except OSError as error:
            raise UserError(
                f"Cannot write the run folder {self.path}: {write_failure(error)}. "
                "Set `megatron_training.save` to a folder that you can write."
            ) from error

    @property
    def exported(self) -> int | None:
        """The iteration whose weights are in hf/."""
        return exported_iteration(self.path)

    @property
    def saved_bytes(self) -> int:
        return sum(checkpoint.size for checkpoint in list_checkpoints(self.path)[0])

    def fall_back(self, error: DamagedError) -> None:
        """Goes back to the checkpoint before the one that a reader found damaged, or refuses to go on."""
        if not (self.checkpoint and error.checkpoint == self.checkpoint.path):
            with refusing_damage():  # it is what `load` names
                raise error
        with self._writing():
            self._resume(damaged=[error])
        self.rewind()

    def rewind(self) -> None:
        """Takes back what was logged after the newest checkpoint, since those iterations will run again."""
        last = self.checkpoint.iteration if self.checkpoint else -1
        last_recorded = last - bool(self.checkpoint and self.checkpoint.unfinished)
        if self._curves:
            self._curves.restart()
        with self._writing():
            metrics = self.path / "metrics.jsonl"
            metrics.touch()
            lines = metrics.read_bytes().splitlines(keepends=True)
            _replace(metrics, b"".join(line for line in lines if _iteration_of(line) <= last_recorded))
            for file in self._rollouts_after(last):
                file.unlink()

    @contextmanager
    def draft_checkpoint(self) -> Iterator[Path]:
        self._claim("checkpoints")
        with scratch(self.path / CHECKPOINTS) as draft:
            yield draft

    def publish(
        self, draft: Path, iteration: int, score: float | None, state: Mapping[str, Any], keep: int
    ) -> Checkpoint:
        (draft / "config.yaml").write_bytes(self._config)
        self._flush_metrics()
        self.checkpoint = publish(draft, iteration, score, state)
        prune(self.path, keep)
        return self.checkpoint

    def amend(self, score: float | None, trainer: Mapping[str, Any], keep: int) -> Checkpoint:
        assert self.checkpoint
        self._flush_metrics()
        self.checkpoint = amend(self.checkpoint, score, trainer)
        prune(self.path, keep)
        return self.checkpoint

    @contextmanager
    def replacing_weights(self, iteration: int) -> Iterator[Path]:
        """What is written to the folder given takes the place of our files in hf/. A user's files stay."""
        target, marker = self.path / "hf", self._marker
        with self._writing(), scratch(self.path) as draft:
            try:
                yield draft
            except DamagedError as error:
                self.fall_back(error)
                raise RunError(f"{error} Resume the run, to train those iterations again.") from error
            flush(*draft.rglob("*"))
            old, new = marker.hf_files, [str(f.relative_to(draft)) for f in draft.rglob("*") if f.is_file()]
            self._claim("hf")
            marker.exported, marker.hf_files = None, sorted({*old, *new})
            _write_marker(self.path, marker)
            # The config goes first and comes last, so a folder that was cut short does not load.
            for name in sorted(old, key=lambda name: name != "config.json"):
                (target / name).unlink(missing_ok=True)
            for name in sorted(new, key=lambda name: name == "config.json"):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(target / name)
            marker.exported, marker.hf_files = iteration, sorted(new)
            _write_marker(self.path, marker)

    def log_metrics(self, iteration: int, metrics: Mapping[str, float]) -> None:
        numbers = {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}
        with self._writing():
            _write_lines(self.path / "metrics.jsonl", "a", [{"iteration": iteration, **numbers}])
        if self._curves:
            with self._best_effort("tensorboard/"):
                self._curves.add(iteration, numbers)

    def log_rollouts(self, iteration: int, rows: Iterable[Mapping[str, Any]]) -> None:
        if not (rows := list(rows)):
            return
        with self._best_effort("rollouts/"):
            self._claim("rollouts")
            (self.path / "rollouts").mkdir(exist_ok=True)
            _write_lines(self.path / "rollouts" / f"iter_{iteration:07d}.jsonl", "w", rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def _flush_metrics(self) -> None:
        with suppress(FileNotFoundError):
            flush(self.path / "metrics.jsonl")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write to the run folder {self.path}: {write_failure(error)}") from error

    @contextmanager
    def _best_effort(self, name: str) -> Iterator[None]:
        """For what a run can do without. It is tried again each time, and a failure is noted once."""
        try:
            yield
        except Exception as error:
            if name not in self._failing:
                self._note(f"Cannot write to {self.path / name}: {write_failure(error)}. Training goes on.")
            self._failing.add(name)
        else:
            self._failing.discard(name)

    def _claim(self, *names: str) -> None:
        """Recorded before the write, so that a killed run's files are still known as ours."""
        if new := [name for name in names if name not in self._marker.written]:
            _write_marker(self.path, replace(self._marker, written=self._marker.written + new))
            self._marker.written += new

    def _found(self) -> dict[str, list[Path]]:
        found = {name: sorted(self.path.glob(pattern)) for name, pattern in PATTERNS.items()}
        return found | {"checkpoints": checkpoint_folders(self.path)}

    def _rollouts_after(self, iteration: int) -> list[Path]:
        numbers = {file: file.stem.removeprefix("iter_") for file in self.path.glob(PATTERNS["rollouts"])}
        return [file for file, number in numbers.items() if number.isdecimal() and int(number) > iteration]

    def _is_unmarked_copy(self) -> bool:
        """`cp -r run/* new/` leaves out the marker. A run is then known by its checkpoints and metrics."""
        metrics = self.path / "metrics.jsonl"
        if (self.path / MARKER).exists() or not metrics.is_file():
            return False
        with metrics.open("rb") as lines:
            first = lines.readline()
        has_checkpoint = any((path / STATE).exists() for path in checkpoint_folders(self.path))
        return has_checkpoint and (not first or _iteration_of(first) < math.inf)

    def _earlier_marker(self) -> "_Marker":
        if self._is_unmarked_copy():
            return _Marker([name for name, files in self._found().items() if files])
        return _read_marker(self.path)

    def _refuse_foreign_files(self, written: Sequence[str]) -> None:
        """A checkpoint is known as ours wherever it was copied from."""
        found = self._found()
        for file in (file for name in PATTERNS if name not in written for file in found[name]):
            if file.name == "report.html" and written:  # `msrl report` writes one for any run
                continue
            if not (file.is_dir() and (file / STATE).exists()):
                raise UserError(
                    f"{file} was not written by a run, and this run would overwrite it. "
                    "Move it, or set `megatron_training.save` to another folder."
                )

    def _resume(self, damaged: list[DamagedError]) -> None:
        """From the newest whole checkpoint. Nothing changes until one has been accepted."""
        self.checkpoint = checkpoint = self._newest_whole(damaged)
        if self._is_unmarked_copy():
            self._adopt_copy()
        self._set_later_weights_aside(checkpoint.iteration)
        for error in damaged:
            assert error.checkpoint
            aside = set_damaged_aside(error.checkpoint)
            self._note(f"{error} It is left out, and kept as {aside.name}. Using {checkpoint.path.name}.")
            # What `rewind` takes back would be wanted if the checkpoint were repaired.
            for file in (*self._found()["metrics"], *self._rollouts_after(checkpoint.iteration)):
                with suppress(OSError):
                    shutil.copy(file, aside / file.name)

    def _newest_whole(self, damaged: list[DamagedError]) -> Checkpoint:
        """Adds what is wrong with the newer ones to `damaged`."""
        known = [error.checkpoint for error in damaged]
        for path in (path for path in reversed(checkpoint_folders(self.path)) if path not in known):
            try:
                check_files(checkpoint := open_checkpoint(path))
                self._accept(checkpoint)
            except DamagedError as error:
                damaged.append(DamagedError(str(error), path))
            else:
                return checkpoint
        raise UserError(
            f"{' '.join(map(str, damaged))} There is no other to resume from. Copy it again, or set "
            "`megatron_training.resume` to never, which moves this run aside and starts over."
        )

    def _adopt_copy(self) -> None:
        """Without the marker, an edited config and all of hf/ may be the user's, so they are kept."""
        found = self._found()
        ours = {file.read_bytes() for file in self.path.glob(f"{PATTERNS['checkpoints']}/config.yaml")}
        edited = [file for file in found["config"] if file.read_bytes() not in ours]
        if unknown := (*edited, *found["hf"]):
            aside, names = self._set_aside(found["hf"], copied=edited), " and ".join(f.name for f in unknown)
            self._note(f"This copy of a run has no {MARKER}, so its {names} went to {aside} for safety.")
        self._marker = _Marker([name for name in self._marker.written if name != "hf"])
        _write_marker(self.path, self._marker)

    def _refuse_to_lose(self, keep: Iterable[Path]) -> None:
        found = self._found()
        for source in (path.expanduser().resolve() for path in keep):
            # The run folder itself stands for its weights, unless it is also a model's folder.
            is_model = any(
                (source / n).exists() for n in ("config.json", "latest_checkpointed_iteration.txt")
            )
            whole_run = source == self.path.resolve() and not is_model
            for weights in (*found["hf"], *found["checkpoints"]):
                if whole_run or source.is_relative_to(weights.resolve()):
                    raise UserError(
                        f"This run loads from {weights}, which it would move aside or replace. "
                        "Set `megatron_training.save` to another folder."
                    )

    def _set_earlier_run_aside(self, resume: str) -> None:
        if ours := [file for files in self._found().values() for file in files]:
            reason = "`resume: never`" if resume == "never" else "it has no checkpoint to resume from"
            self._note(f"Moved the earlier run to {self._set_aside(ours)} ({reason}).")
        self._marker = _Marker()

    def _set_later_weights_aside(self, iteration: int) -> None:
        """Their checkpoint is gone, so hf/ is the only copy."""
        if (exported := self.exported) is None or exported <= iteration:
            return
        found = self._found()
        logs = [file for name in found if name not in ("hf", "checkpoints") for file in found[name]]
        aside = self._set_aside(found["hf"], copied=logs)
        self._marker = _Marker([name for name in self._marker.written if name != "hf"])
        _write_marker(self.path, self._marker)
        self._note(
            f"hf/ is of iteration {exported}, but the newest whole checkpoint is of {iteration}. "
            f"Moved it to {aside}, with a copy of its metrics and rollouts."
        )

    def _set_aside(self, moved: Sequence[Path], copied: Sequence[Path] = ()) -> Path:
        numbered = (self.path / "previous" / str(number) for number in itertools.count(1))
        aside = next(folder for folder in numbered if not folder.exists())
        aside.mkdir(parents=True)
        _write_marker(aside, self._marker)
        for file in (*copied, *moved):
            target = aside / file.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            if file in copied:
                shutil.copyfile(file, target)
            else:
                file.rename(target)
        return aside


@dataclass
class _Marker:
    written: list[str] = field(default_factory=list)  # keys of PATTERNS
    exported: int | None = None
    hf_files: list[str] = field(default_factory=list)


def exported_iteration(folder: Path) -> int | None:
    return _read_marker(folder).exported if (folder / "hf" / "config.json").exists() else None


def _read_marker(folder: Path) -> _Marker:
    """What an earlier run wrote in this folder."""
    file = folder / MARKER
    if not file.exists():
        return _Marker()
    fix = "set `megatron_training.save` to another folder."
    try:
        marker = json.loads(file.read_bytes())
        if marker["format"] > FORMAT:
            raise UserError(f"{folder} was written by a newer release. Upgrade, or {fix}")
        hf_files = list(marker.get("hf_files", ()))
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in hf_files):
            raise ValueError("a file outside hf/")
        return _Marker(list(marker["written"]), marker.get("exported"), hf_files)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged, so the run's files cannot be told from yours: {fix}") from error


def _write_marker(folder: Path, marker: _Marker) -> None:
    _replace(folder / MARKER, json.dumps({"format": FORMAT, **asdict(marker)}).encode() + b"\n")


def _replace(file: Path, content: bytes) -> None:
    """All of it or none."""
    draft = file.with_name(f"{MARKER}.tmp")
    draft.write_bytes(content)
    flush(draft)
    draft.replace(file)


def _iteration_of(line: bytes) -> float:
    """A line that was cut short belongs to no iteration."""
    match = re.match(rb'\{"iteration": (\d+).*\}\r?\n', line)
    return int(match[1]) if match else math.inf


def _write_lines(file: Path, mode: str, rows: Iterable[Mapping[str, Any]]) -> None:
    # backslashreplace turns half a surrogate pair into the escape that JSON has for it.
    with file.open(mode, encoding="utf-8", errors="backslashreplace") as stream:
        for row in rows:
            line = json.dumps(_finite(row), ensure_ascii=False, allow_nan=False)
            stream.write(line.translate(LINE_BREAK_ESCAPES) + "\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
