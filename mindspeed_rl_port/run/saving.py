"""When checkpoints are written, and what they hold besides the engines."""

import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mindspeed_rl_port.config.criterion import criterion_of, usual_criterion
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.engine.training_state import restore_optimizer
from mindspeed_rl_port.errors import RunError, WorkerDiedError, is_out_of_memory, write_failure
from mindspeed_rl_port.run.identity import changes_scores
from mindspeed_rl_port.run.job import Job
from mindspeed_rl_port.run.publishing import Publication
from mindspeed_rl_port.run.resuming import origins
from mindspeed_rl_port.run.saved_groups import SavedGroup, write_in_flight
from mindspeed_rl_port.run.stopping import how_to_resume
from mindspeed_rl_port.storage.checkpoints import Checkpoint, best_checkpoint, list_checkpoints
from mindspeed_rl_port.storage.run_folder import RunFolder
from mindspeed_rl_port.tracking.metrics import Metrics
from mindspeed_rl_port.weights.adapter_export import describe_adapter
from mindspeed_rl_port.weights.export import write_description, write_files


@dataclass
class _Save:
    """One that has begun."""

    iteration: int
    score: float | None
    start: float
    waited_s: float  # by training
    publication: Publication
    cleanup: ExitStack  # removes the draft


class Saver:
    """Remembers the last whole iteration, which can be saved until the next optimizer step.

    One checkpoint at a time is written in the background.
    """

    def __init__(self, job: Job, folder: RunFolder, roles: Mapping[str, Role]) -> None:
        self._job, self._folder, self._settings = job, folder, job.config.run
        self._roles = {name: roles[name] for name in job.config.trained_roles}
        self._steps_noted = self._steps()
        self._saved_at = time.monotonic()
        self._best = best_checkpoint(list_checkpoints(folder.path)[0])
        self._scores_from = 0  # the first iteration that was evaluated as the next will be
        self._criterion = criterion_of(job.config)
        self._origins = origins(job.config)
        adapted = {name: role for name, role in job.config.trained_roles.items() if role.has_adapters}
        self._adapter_files = {
            name: describe_adapter(role, job.sources[name]) for name, role in adapted.items()
        }
        self._unsaved: tuple[int, float | None, dict[str, Any]] | None = None
        self._in_flight: Sequence[SavedGroup] = ()
        self._saving: _Save | None = None
        self._thread = threading.current_thread()  # the one that may call the workers

    def restore(self, checkpoint: Checkpoint) -> None:
        own = checkpoint is self._folder.checkpoint
        self._job.note(f"Resuming after iteration {checkpoint.iteration}, from {checkpoint.path}")
        self._scores_from = checkpoint.state.get("scores_from", 0)
        job, usual = self._job, usual_criterion(self._job.config)
        has_new_criterion = checkpoint.state.get("scored_by", str(usual)) != str(self._criterion)
        if has_new_criterion or changes_scores(checkpoint.state["identity"], job.identity, job.config):
            if self._best:
                self._job.note(
                    f"Evaluation has changed, so {self._best.path} is no longer kept as the best. "
                    "To keep it, put a file in it."
                )
            self._best, self._scores_from = None, checkpoint.iteration + 1
        if not checkpoint.state["has_optimizer"]:
            self._job.note("It was saved with no_save_optim, so the optimizer starts afresh.")
        elif own or not self._settings.no_load_optim:
            for name, role in self._roles.items():
                role.steps = checkpoint.state["optimizer_steps"].get(name, 0)
                if role.steps:
                    role.apply(restore_optimizer, checkpoint.path / name, role.steps)
        self._steps_noted = self._steps()

    def note_iteration(
        self, iteration: int, metrics: Metrics, loop_state: Mapping[str, Any], in_flight: Sequence[SavedGroup]
    ) -> None:
        self._steps_noted, self._in_flight = self._steps(), in_flight
        score = self._criterion.score(metrics)
        state = {
            "trainer": loop_state,
            "optimizer_steps": self._steps_noted,
            "has_optimizer": not self._settings.no_save_optim,
            "identity": self._job.identity,
            "origins": self._origins,
            "scores_from": self._scores_from,
            "scored_by": str(self._criterion),
        }
        if iteration > 0 or self._settings.train_iters == 0:
            self._unsaved = iteration, score if math.isfinite(score) else None, state

    @property
    def is_due(self) -> bool:
        if self._unsaved is None:
            return False
        settings, (iteration, score, _) = self._settings, self._unsaved
        minutes = (time.monotonic() - self._saved_at) / 60
        scores = [each.score for each in (self._best, self._saving) if each and each.score is not None]
        return bool(
            iteration == settings.train_iters
            or (settings.save_interval and iteration % settings.save_interval == 0)
            or (0 < settings.save_interval_minutes <= minutes and not self.is_saving)
            or (score is not None and score > max(scores, default=-math.inf))
        )

    @property
    def is_saving(self) -> bool:
        return self._saving is not None

    @property
    def weights_unchanged(self) -> bool:
        """Since the last whole iteration."""
        return self._steps() == self._steps_noted

    @property
    def can_save(self) -> bool:
        usable = all(role.group.usable for role in self._roles.values())
        return self._unsaved is not None and self.weights_unchanged and usable

    def save(self) -> None:
        """Waits for the save before. It returns once training can no longer change what is saved."""
        assert self._unsaved is not None
        self.wait()
        (iteration, score, state), self._unsaved = self._unsaved, None
        self._job.timer.enter("save")
        with self._explaining(iteration):
            if self._folder.checkpoint and self._folder.checkpoint.iteration == iteration:
                # It was saved before its evaluation, and its weights have not changed since.
                score = score if iteration >= self._scores_from else None
                self._note_saved(self._folder.amend(score, state["trainer"], self._settings.keep_checkpoints))
                return
            self._saving = self._begin(iteration, score, state)
        if not self._settings.async_save:
            self.wait()

    def wait(self) -> None:
        """Until the save that has begun is published."""
        if not (saving := self._saving):
            return
        start = time.monotonic()
        if not saving.publication.has_ended:
            self._job.timer.enter("save")
        try:
            with self._explaining(saving.iteration):
                saving.publication.wait()
        except Exception:
            self._unsaved = None  # a later iteration would fare no better
            raise
        finally:
            saving.waited_s += time.monotonic() - start
            self.close()

    def check(self) -> None:
        """Reports a save that has ended, and raises if it has failed."""
        if threading.current_thread() is self._thread and self._saving and self._saving.publication.has_ended:
            self.wait()

    def rescue(self, after_a_death: bool) -> None:
        """Saves what can be saved of a run that is ending. Why it ends stays the error to show."""
        phase = self._job.timer.phase  # that error's advice depends on it
        try:
            if after_a_death and not all(role.group.usable for role in self._roles.values()):
                return  # a dead rank will not finish its write
            self.wait()
            if self.can_save:
                self.save()
                self.wait()
        except Exception as error:
            self._job.note(str(error) if isinstance(error, RunError) else f"Cannot save: {error}")
        finally:
            self._job.timer.phase = phase

    def close(self) -> None:
        """Gives up a save that the ranks have not finished."""
        if not (saving := self._saving):
            return
        self._saving = None
        with saving.cleanup:
            if checkpoint := saving.publication.close():
                self._job.stopping.note_time("save", seconds := saving.publication.ended_at - saving.start)
                waited = min(saving.waited_s, seconds)
                self._note_saved(checkpoint, f" in {seconds:.1f}s (training waited {waited:.1f}s)")

    def _begin(self, iteration: int, score: float | None, state: Mapping[str, Any]) -> _Save:
        start, settings = time.monotonic(), self._settings
        with ExitStack() as cleanup:
            draft = cleanup.enter_context(self._folder.draft_checkpoint())
            for name, role in self._roles.items():
                (draft / name).mkdir()
                with_optimizer = state["has_optimizer"] and role.steps > 0
                if any(role.group.call_all("save", name, draft / name, with_optimizer, settings.async_save)):
                    self._job.note(
                        f"A host had too little free memory for a copy of the {name}, so training waited for "
                        "the disk. `msrl plan` shows what the copy takes."
                    )
            publish = partial(self._publish, draft, iteration, score, state, self._in_flight)
            publication = Publication(draft, self._roles, publish, 60 * settings.hang_timeout_minutes)
            return _Save(iteration, score, start, time.monotonic() - start, publication, cleanup.pop_all())

    def _publish(
        self,
        draft: Path,
        iteration: int,
        score: float | None,
        state: Mapping[str, Any],
        in_flight: Sequence[SavedGroup],
    ) -> Checkpoint:
        """On the publication's thread."""
        job = self._job
        for name, role in self._roles.items():
            form, files, folder = job.stored_forms[name], job.tokenizer_files, draft / name
            write_description(name, role.settings, role.architecture, form, files, job.generation, folder)
            write_files(self._adapter_files.get(name, {}), folder)
        if in_flight:
            write_in_flight(draft, in_flight)
        return self._folder.publish(draft, iteration, score, state, self._settings.keep_checkpoints)

    def _note_saved(self, checkpoint: Checkpoint, times: str = "") -> None:
        self._best = best_checkpoint([self._best, checkpoint] if self._best else [checkpoint])
        self._saved_at = time.monotonic()
        best = ", the best by evaluation" if self._best is checkpoint else ""
        self._job.note(f"Saved {checkpoint.path}{times}{best}")

    @contextmanager
    def _explaining(self, iteration: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # on a full disk, a tokenizer raises a plain Exception
            if isinstance(error, WorkerDiedError) or is_out_of_memory(error):
                raise
            last = self._folder.checkpoint
            raise RunError(
                f"Cannot save iteration {iteration}: {write_failure(error)}\n"
                + (f"{last.path} is whole. {how_to_resume(self._job.config)}" if last else "")
            ) from error

    def _steps(self) -> dict[str, int]:
        return {name: role.steps for name, role in self._roles.items()}
