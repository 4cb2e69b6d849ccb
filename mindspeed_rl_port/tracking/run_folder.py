"""The folder that a run writes. Nothing in it that a run did not write is changed."""

import itertools
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from mindspeed_rl_port.errors import RunError, UserError

FORMAT = 1
MARKER = ".msrl-run.json"
# Where a run may write. The marker lists those that it did; a match of any other belongs to the user.
PATTERNS = {
    "config": "config.yaml",
    "metrics": "metrics.jsonl",
    "rollouts": "rollouts/iter_*.jsonl",
    "tensorboard": "tensorboard/events.out.tfevents.*.msrl",
    "hf": "hf",
}
# JSON allows these raw, but many readers take them for line ends.
LINE_BREAK_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class RunFolder:
    """Opens `path` for a new run, after moving an earlier run's files to `previous/<n>/`.

    `keep` lists where the run loads weights and tokenizers from, which must not be among the files that move.
    """

    def __init__(
        self,
        path: str | Path,
        config_yaml: str,
        resume: Literal["auto", "never"],
        tensorboard: bool,
        keep: Iterable[Path] = (),
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        self.notices: list[str] = []
        self._written: list[str] = []
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._set_earlier_run_aside(resume, keep)
            self._claim("config", "metrics", *(["tensorboard"] if tensorboard else []))
            (self.path / "config.yaml").write_text(config_yaml, encoding="utf-8")
            (self.path / "metrics.jsonl").touch()
            self._curves = _Curves(self.path / "tensorboard") if tensorboard else None
        except OSError as error:
            raise UserError(
                f"Cannot write the run folder {self.path}: {error}. "
                "Set `megatron_training.save` to a folder that you can write."
            ) from error

    @property
    def hf_path(self) -> Path:
        """Where the final weights go. From the first use on, what is there counts as this run's."""
        with self._writing():
            self._claim("hf")
        return self.path / "hf"

    def log_metrics(self, iteration: int, metrics: Mapping[str, float]) -> None:
        numbers = {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}
        with self._writing():
            _write_lines(self.path / "metrics.jsonl", "a", [{"iteration": iteration, **numbers}])
            if self._curves is not None:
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
        if self._curves is not None:
            self._curves.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write to the run folder {self.path}: {error}") from error

    def _claim(self, *names: str) -> None:
        """Recorded before the write, so that a killed run's files are still known as ours."""
        if new := [name for name in names if name not in self._written]:
            self._written += new
            _write_marker(self.path, self._written)

    def _set_earlier_run_aside(self, resume: str, keep: Iterable[Path]) -> None:
        written = _read_marker(self.path)
        found = {name: sorted(self.path.glob(pattern)) for name, pattern in PATTERNS.items()}
        if foreign := [file for name in PATTERNS if name not in written for file in found[name]]:
            raise UserError(
                f"{foreign[0]} was not written by a run, and this run would overwrite it. "
                "Move it, or set `megatron_training.save` to another folder."
            )
        ours = [file for files in found.values() for file in files]
        if not ours:
            return
        if found["hf"] and any(self._reads_our_weights(source) for source in keep):
            raise UserError(
                f"This run loads from {self.path / 'hf'}, which it would move aside. "
                "Set `megatron_training.save` to another folder."
            )
        numbered = (self.path / "previous" / str(number) for number in itertools.count(1))
        aside = next(folder for folder in numbered if not folder.exists())
        aside.mkdir(parents=True)
        _write_marker(aside, written)
        for file in ours:
            target = aside / file.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            file.rename(target)
        reason = "`resume: never`" if resume == "never" else "it has no checkpoint to resume from"
        self.notices.append(f"Moved the earlier run to {aside} ({reason}).")

    def _reads_our_weights(self, source: Path) -> bool:
        source = source.expanduser().resolve()
        if source == self.path.resolve():  # means hf/, unless the folder is itself a model's
            return not (source / "config.json").exists()
        return source.is_relative_to((self.path / "hf").resolve())


class _Curves:
    """Scalars for TensorBoard, whose import a run without them does not pay for."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(folder), filename_suffix=".msrl")

    def add(self, iteration: int, metrics: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=iteration)
        for name, value in metrics.items():
            event.summary.value.add(tag=f"train/{name}", simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _read_marker(folder: Path) -> list[str]:
    """What an earlier run wrote in this folder."""
    file = folder / MARKER
    if not file.exists():
        return []
    fix = "set `megatron_training.save` to another folder."
    try:
        marker = json.loads(file.read_bytes())
        if marker["format"] > FORMAT:
            raise UserError(f"{folder} was written by a newer release. Upgrade, or {fix}")
        return list(marker["written"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged, so the run's files cannot be told from yours: {fix}") from error


def _write_marker(folder: Path, written: list[str]) -> None:
    draft = folder / f"{MARKER}.tmp"
    draft.write_text(json.dumps({"format": FORMAT, "written": written}) + "\n")
    draft.replace(folder / MARKER)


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
