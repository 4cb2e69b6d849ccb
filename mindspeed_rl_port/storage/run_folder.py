"""The folder that a run writes. Nothing in it that a run did not write is changed."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from mindspeed_rl_port.errors import Note, RunError, UserError, write_failure
from mindspeed_rl_port.storage import checkpoints
from mindspeed_rl_port.storage.adapter_folder import BASE_RECORD
from mindspeed_rl_port.storage.checkpoints import Checkpoint, DamagedError, checkpoint_folders, scratch
from mindspeed_rl_port.storage.files import flush, iteration_of, write_atomically, write_json_lines
from mindspeed_rl_port.storage.lock import hold_lock
from mindspeed_rl_port.storage.ownership import (
    EVALUATION_ONLY,
    EXPORTS,
    MARKER,
    PATTERNS,
    Marker,
    Ownership,
    exported_iteration,
)

SampleLog = Literal["rollouts", "failed", "eval"]  # keys of PATTERNS


class RunFolder(ExitStack[None]):
    """Opens `path` to resume its newest checkpoint, or else after moving an earlier run to `previous/<n>/`.

    `keep` lists where the run loads weights and tokenizers from, which must not be among the files that move.
    `accept` may refuse the checkpoint, before anything has changed. If it finds damage, the one before is
    tried. What the user should know goes to `note`.
    """

    def __init__(
        self,
        path: str | Path,
        config_yaml: str,
        resume: Literal["auto", "never", "allow_changes"],
        tensorboard: bool,
        keep: Iterable[Path] = (),
        accept: Callable[[Checkpoint], None] = lambda checkpoint: None,
        *,
        note: Note,
        lora: bool = False,
    ) -> None:
        super().__init__()
        self.path = Path(path).expanduser().absolute()
        self.checkpoint: Checkpoint | None = None  # the newest
        self._note, self._accept = note, accept
        self._config = config_yaml.encode()
        self._failing: set[Path] = set()  # folders of samples
        try:
            with ExitStack() as cleanup:
                self.path.mkdir(parents=True, exist_ok=True)
                Ownership(self.path)  # a folder that is refused gets no lock file
                cleanup.enter_context(hold_lock(self.path, self._note))
                self._ownership = Ownership(self.path)  # now that no other run can change it
                self._ownership.refuse_to_lose(keep)
                if lora:
                    self._ownership.refuse_foreign_adapter()
                if resume != "never" and checkpoint_folders(self.path):
                    self._resume(damaged=[])
                else:
                    self._set_earlier_run_aside(resume)
                checkpoints.clear_scratch(self.path)
                optional = ["tensorboard"] if tensorboard else []
                self._ownership.claim("config", "metrics", "report", "logs", *optional)
                write_atomically(self.path / "config.yaml", self._config)
                self.rewind()
                self.push(cleanup.pop_all())
        except OSError as error:
            raise UserError(
                f"Cannot write the run folder {self.path}: {write_failure(error)}. "
                "Set `megatron_training.save` to a folder that you can write."
            ) from error

    def fall_back(self, error: DamagedError) -> None:
        """Goes back to the checkpoint before the one that a reader found damaged, or refuses to go on."""
        if not (self.checkpoint and error.checkpoint == self.checkpoint.path):
            with checkpoints.refusing_damage():  # it is what `load` names
                raise error
        with self._writing():
            self._resume(damaged=[error])
        self.rewind()

    def rewind(self) -> None:
        """Takes back what was logged after the newest checkpoint, since those iterations will run again."""
        last = self.checkpoint.iteration if self.checkpoint else -1
        last_recorded = last - bool(self.checkpoint and self.checkpoint.unfinished)
        with self._writing():
            metrics = self.path / "metrics.jsonl"
            metrics.touch()
            lines = metrics.read_bytes().splitlines(keepends=True)
            write_atomically(metrics, b"".join(line for line in lines if iteration_of(line) <= last_recorded))
            for file in self._samples_after(last, "rollouts", "failed") + self._samples_after(
                last_recorded, "eval"
            ):
                file.unlink()

    @contextmanager
    def draft_checkpoint(self) -> Iterator[Path]:
        self._ownership.claim("checkpoints")
        with scratch(self.path / checkpoints.FOLDER) as draft:
            yield draft

    def publish(
        self, draft: Path, iteration: int, score: float | None, state: Mapping[str, Any], keep: int
    ) -> Checkpoint:
        (draft / "config.yaml").write_bytes(self._config)
        flush(*self.path.glob("metrics.jsonl"))  # a user may have deleted it
        self.checkpoint = checkpoints.publish(draft, iteration, score, state)
        checkpoints.prune(self.path, keep)
        return self.checkpoint

    def amend(self, score: float | None, trainer: Mapping[str, Any], keep: int) -> Checkpoint:
        assert self.checkpoint
        flush(*self.path.glob("metrics.jsonl"))
        self.checkpoint = checkpoints.amend(self.checkpoint, score, trainer)
        checkpoints.prune(self.path, keep)
        return self.checkpoint

    @contextmanager
    def replacing_weights(self, iteration: int, kind: str = "hf") -> Iterator[Path]:
        """What is written to the folder given takes the place of our files in hf/ or adapter/.

        A user's files stay. The iteration counts as exported once hf/ is written, so adapter/ comes first.
        """
        target, config, listing = self.path / kind, EXPORTS[kind], f"{kind}_files"
        with self._writing(), scratch(self.path) as draft:
            try:
                yield draft
            except DamagedError as error:
                self.fall_back(error)
                raise RunError(f"{error} Resume the run, to train those iterations again.") from error
            flush(*draft.rglob("*"))
            old = getattr(self._ownership.marker, listing)
            new = [str(file.relative_to(draft)) for file in draft.rglob("*") if file.is_file()]
            self._ownership.claim(kind)
            self._ownership.record(exported=None, **{listing: sorted({*old, *new})})
            # The config goes first and comes last, so a folder that was cut short does not load.
            # An adapter's record stays throughout, since it shows that the folder is ours.
            for name in sorted({*old} - {BASE_RECORD}, key=lambda name: name != config):
                (target / name).unlink(missing_ok=True)
            for name in sorted(new, key=lambda name: (name == config, name != BASE_RECORD)):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(target / name)
            self._ownership.record(exported=iteration if kind == "hf" else None, **{listing: sorted(new)})

    def log_metrics(self, iteration: int, metrics: Mapping[str, float]) -> None:
        with self._writing():
            write_json_lines(self.path / "metrics.jsonl", "a", [{"iteration": iteration, **metrics}])

    def log_samples(self, kind: SampleLog, iteration: int, rows: Iterable[Mapping[str, Any]]) -> None:
        """A run can do without these. Each iteration tries again, and a failure is noted once."""
        if (first := next(rows := iter(rows), None)) is None:
            return
        file = self.path / PATTERNS[kind].replace("*", f"{iteration:07d}")
        try:
            self._ownership.claim(kind)
            file.parent.mkdir(exist_ok=True)
            write_json_lines(file, "w", chain([first], rows))
            self._failing.discard(file.parent)
        except Exception as error:
            if file.parent not in self._failing:
                self._note(f"Cannot write to {file.parent}: {write_failure(error)}. Training goes on.")
            self._failing.add(file.parent)

    def mark_as_evaluation(self) -> None:
        """A later evaluation may then move these files aside, as it would never do to a run's."""
        with self._writing():
            self._ownership.claim(EVALUATION_ONLY)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write to the run folder {self.path}: {write_failure(error)}") from error

    def _samples_after(self, iteration: int, *kinds: SampleLog) -> list[Path]:
        found = self._ownership.find_files()
        numbers = {file: file.stem.partition("_")[2] for kind in kinds for file in found[kind]}
        return [file for file, number in numbers.items() if number.isdecimal() and int(number) > iteration]

    def _resume(self, damaged: list[DamagedError]) -> None:
        """From the newest whole checkpoint. Nothing changes until one has been accepted."""
        self.checkpoint = checkpoint = self._newest_whole(damaged)
        if self._ownership.is_unmarked_copy():
            self._adopt_copy()
        self._set_later_weights_aside(checkpoint.iteration)
        for error in damaged:
            assert error.checkpoint
            aside = checkpoints.set_damaged_aside(error.checkpoint)
            self._note(f"{error} It is left out, and kept as {aside.name}. Using {checkpoint.path.name}.")
            # What `rewind` takes back would be wanted if the checkpoint were repaired.
            for file in (
                self.path / "metrics.jsonl",
                *self._samples_after(checkpoint.iteration, "rollouts", "failed"),
            ):
                with suppress(OSError):
                    shutil.copy(file, aside / file.name)

    def _newest_whole(self, damaged: list[DamagedError]) -> Checkpoint:
        """Adds what is wrong with the newer ones to `damaged`."""
        known = [error.checkpoint for error in damaged]
        for path in reversed([path for path in checkpoint_folders(self.path) if path not in known]):
            try:
                checkpoints.check_files(checkpoint := checkpoints.open_checkpoint(path))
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
        found = self._ownership.find_files()
        ours = {file.read_bytes() for file in self.path.glob(f"{checkpoints.FOLDER}/iter_*/config.yaml")}
        edited = [file for file in found["config"] if file.read_bytes() not in ours]
        if unknown := (*edited, *found["hf"], *found["adapter"]):
            aside = self._ownership.set_aside(found["hf"] + found["adapter"], copied=edited)
            names = " and ".join(file.name for file in unknown)
            self._note(f"This copy of a run has no {MARKER}, so its {names} went to {aside} for safety.")
        self._ownership.disown_weights()

    def _set_earlier_run_aside(self, resume: str) -> None:
        if ours := [file for files in self._ownership.find_files().values() for file in files]:
            reason = "`resume: never`" if resume == "never" else "it has no checkpoint to resume from"
            was_evaluation = EVALUATION_ONLY in self._ownership.marker.written
            what, why = ("evaluation", "") if was_evaluation else ("run", f" ({reason})")
            self._note(f"Moved the earlier {what} to {self._ownership.set_aside(ours)}{why}.")
        self._ownership.marker = Marker()

    def _set_later_weights_aside(self, iteration: int) -> None:
        """Their checkpoint is gone, so hf/ and adapter/ are the only copies."""
        exported = exported_iteration(self.path) or exported_iteration(self.path, "adapter")
        if exported is None or exported <= iteration:
            return
        found = self._ownership.find_files()
        logs = [file for name in found if name not in (*EXPORTS, "checkpoints") for file in found[name]]
        aside = self._ownership.set_aside(found["hf"] + found["adapter"], copied=logs)
        self._ownership.disown_weights()
        self._note(
            f"hf/ is of iteration {exported}, but the newest whole checkpoint is of {iteration}. "
            f"Moved it to {aside}, with a copy of its metrics and rollouts."
        )
