"""The folder that a run writes. Nothing in it that a run did not write is changed."""

import itertools
import json
import math
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.tracking.checkpoints import FOLDER as CHECKPOINTS
from mindspeed_rl_port.tracking.checkpoints import (
    STATE,
    Checkpoint,
    clear_scratch,
    flush,
    list_checkpoints,
    prune,
    publish,
    scratch,
)
from mindspeed_rl_port.tracking.lock import hold_lock

FORMAT = 1
MARKER = ".msrl-run.json"
# Where a run may write. The marker lists those that it did; a match of any other belongs to the user.
PATTERNS = {
    "config": "config.yaml",
    "metrics": "metrics.jsonl",
    "rollouts": "rollouts/iter_*.jsonl",
    "tensorboard": "tensorboard/events.out.tfevents.*.msrl",
    "report": "report.html",
    "hf": "hf",
    "checkpoints": f"{CHECKPOINTS}/iter_*",
}
# JSON allows these raw, but many readers take them for line ends.
LINE_BREAK_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class RunFolder:
    """Opens `path` to resume its newest checkpoint, or else after moving an earlier run to `previous/<n>/`.

    `keep` lists where the run loads weights and tokenizers from, which must not be among the files that move.
    `accept` may refuse the checkpoint, before anything has changed.
    """

    def __init__(
        self,
        path: str | Path,
        config_yaml: str,
        resume: Literal["auto", "never", "allow_changes"],
        tensorboard: bool,
        keep: Iterable[Path] = (),
        accept: Callable[[Checkpoint], None] = lambda checkpoint: None,
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        self.notices: list[str] = []
        self.checkpoint: Checkpoint | None = None  # the newest
        self._marker = _Marker()
        self._tensorboard = tensorboard
        self._curves: _Curves | None = None
        try:
            with ExitStack() as cleanup:
                self.path.mkdir(parents=True, exist_ok=True)
                self._refuse_foreign_files()
                cleanup.enter_context(hold_lock(self.path, self.notices.append))
                if resume != "never":
                    self._find_checkpoint()
                self._refuse_to_lose(keep)
                if self.checkpoint:
                    accept(self.checkpoint)
                    self._marker = _read_marker(self.path)
                    self._set_later_weights_aside(self.checkpoint.iteration)
                else:
                    self._set_earlier_run_aside(resume)
                clear_scratch(self.path)
                self._claim("config", "metrics", "report", *(["tensorboard"] if tensorboard else []))
                _replace(self.path / "config.yaml", config_yaml.encode())
                self.rewind()
                self._cleanup = cleanup.pop_all()
        except OSError as error:
            raise UserError(
                f"Cannot write the run folder {self.path}: {error}. "
                "Set `megatron_training.save` to a folder that you can write."
            ) from error

    @property
    def exported(self) -> int | None:
        """The iteration whose weights are in hf/."""
        return exported_iteration(self.path)

    def rewind(self) -> None:
        """Takes back what was logged after the newest checkpoint, since those iterations will run again."""
        self._last = last = self.checkpoint.iteration if self.checkpoint else -1
        self._close_curves()
        with self._writing():
            metrics = self.path / "metrics.jsonl"
            metrics.touch()
            lines = metrics.read_bytes().splitlines(keepends=True)
            _replace(metrics, b"".join(line for line in lines if _iteration_of(line) <= last))
            for file in self.path.glob(PATTERNS["rollouts"]):
                number = file.stem.removeprefix("iter_")
                if number.isdecimal() and int(number) > last:
                    file.unlink()

    @contextmanager
    def draft_checkpoint(self) -> Iterator[Path]:
        self._claim("checkpoints")
        with scratch(self.path / CHECKPOINTS) as draft:
            yield draft

    def publish(
        self, draft: Path, iteration: int, score: float | None, state: Mapping[str, Any], keep: int
    ) -> Checkpoint:
        shutil.copyfile(self.path / "config.yaml", draft / "config.yaml")
        flush(self.path / "metrics.jsonl")
        self.checkpoint = publish(draft, iteration, score, state)
        prune(self.path, keep)
        return self.checkpoint

    @contextmanager
    def replacing_weights(self, iteration: int) -> Iterator[Path]:
        """What is written to the folder given takes the place of our files in hf/. A user's files stay."""
        target, marker = self.path / "hf", self._marker
        with self._writing(), scratch(self.path) as draft:
            yield draft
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
            if self._tensorboard:
                self._curves = self._curves or _Curves(self.path / "tensorboard", self._last + 1)
                self._curves.add(iteration, numbers)

    def log_rollouts(self, iteration: int, rows: Iterable[Mapping[str, Any]]) -> None:
        if not (rows := list(rows)):
            return
        with self._writing():
            self._claim("rollouts")
            (self.path / "rollouts").mkdir(exist_ok=True)
            _write_lines(self.path / "rollouts" / f"iter_{iteration:07d}.jsonl", "w", rows)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._cleanup:
            self._close_curves()

    def _close_curves(self) -> None:
        curves, self._curves = self._curves, None
        if curves is not None:
            with suppress(OSError):  # the error was raised when the write failed
                curves.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write to the run folder {self.path}: {error}") from error

    def _claim(self, *names: str) -> None:
        """Recorded before the write, so that a killed run's files are still known as ours."""
        if new := [name for name in names if name not in self._marker.written]:
            self._marker.written += new
            _write_marker(self.path, self._marker)

    def _found(self) -> dict[str, list[Path]]:
        found = {name: sorted(self.path.glob(pattern)) for name, pattern in PATTERNS.items()}
        found["checkpoints"] = [path for path in found["checkpoints"] if re.fullmatch(r"iter_\d+", path.name)]
        return found

    def _refuse_foreign_files(self) -> None:
        """A checkpoint is known as ours wherever it was copied from."""
        found, written = self._found(), _read_marker(self.path).written
        for file in (file for name in PATTERNS if name not in written for file in found[name]):
            if file.name == "report.html" and written:  # `msrl report` writes one for any run
                continue
            if not (file.is_dir() and (file / STATE).exists()):
                raise UserError(
                    f"{file} was not written by a run, and this run would overwrite it. "
                    "Move it, or set `megatron_training.save` to another folder."
                )

    def _find_checkpoint(self) -> None:
        whole, problems = list_checkpoints(self.path)
        if problems and not whole:
            raise UserError(
                f"{problems[-1]} There is no other to resume from. Copy it again, or set "
                "`megatron_training.resume` to never, which moves this run aside and starts over."
            )
        self.notices += [f"{problem} It is left out." for problem in problems]
        self.checkpoint = whole[-1] if whole else None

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
            self.notices.append(f"Moved the earlier run to {self._set_aside(ours)} ({reason}).")

    def _set_later_weights_aside(self, iteration: int) -> None:
        """Their checkpoint is gone, so hf/ is the only copy."""
        if (exported := self.exported) is None or exported <= iteration:
            return
        found = self._found()
        logs = [file for name in found if name not in ("hf", "checkpoints") for file in found[name]]
        aside = self._set_aside(found["hf"], copied=logs)
        self._marker = _Marker([name for name in self._marker.written if name != "hf"])
        _write_marker(self.path, self._marker)
        self.notices.append(
            f"hf/ is of iteration {exported}, but the newest whole checkpoint is of {iteration}. "
            f"Moved it to {aside}, with a copy of its metrics and rollouts."
        )

    def _set_aside(self, moved: Sequence[Path], copied: Sequence[Path] = ()) -> Path:
        numbered = (self.path / "previous" / str(number) for number in itertools.count(1))
        aside = next(folder for folder in numbered if not folder.exists())
        aside.mkdir(parents=True)
        _write_marker(aside, _read_marker(self.path))
        for file in (*copied, *moved):
            target = aside / file.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            if file in copied:
                shutil.copyfile(file, target)
            else:
                file.rename(target)
        return aside


class _Curves:
    """Scalars for TensorBoard, whose import a run without them does not pay for."""

    def __init__(self, folder: Path, first_iteration: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(folder), filename_suffix=".msrl")
        # This makes TensorBoard drop what earlier files hold from that iteration on.
        restart = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=first_iteration, session_log=restart))

    def add(self, iteration: int, metrics: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=iteration)
        for name, value in metrics.items():
            event.summary.value.add(tag=f"train/{name}", simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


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
