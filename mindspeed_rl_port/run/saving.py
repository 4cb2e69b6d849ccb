"""When checkpoints are written, and what they hold besides the engines."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from mindspeed_rl_port.config.criterion import criterion_of, usual_criterion
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.engine.training_state import restore_optimizer, save_engine
from mindspeed_rl_port.errors import RunError, WorkerDiedError, is_out_of_memory, write_failure
from mindspeed_rl_port.run.identity import changes_scores
from mindspeed_rl_port.run.job import Job
from mindspeed_rl_port.run.resuming import origins
from mindspeed_rl_port.run.saved_groups import SavedGroup, write_in_flight
from mindspeed_rl_port.run.stopping import how_to_resume
from mindspeed_rl_port.storage.checkpoints import Checkpoint, best_checkpoint, list_checkpoints
from mindspeed_rl_port.storage.run_folder import RunFolder
from mindspeed_rl_port.tracking.metrics import Metrics
from mindspeed_rl_port.weights.adapter_export import describe_adapter
from mindspeed_rl_port.weights.export import write_description, write_files


class Saver:
    """Remembers the last whole iteration, which can be saved until the next optimizer step."""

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
        return bool(
            iteration == settings.train_iters
            or (settings.save_interval and iteration % settings.save_interval == 0)
            or 0 < settings.save_interval_minutes <= minutes
            or (score is not None and (self._best is None or score > (self._best.score or 0.0)))
        )

    @property
    def weights_unchanged(self) -> bool:
        """Since the last whole iteration."""
        return self._steps() == self._steps_noted

    @property
    def can_save(self) -> bool:
        usable = all(role.group.usable for role in self._roles.values())
        return self._unsaved is not None and self.weights_unchanged and usable

    def save(self) -> None:
        assert self._unsaved is not None
        job, start = self._job, time.monotonic()
        (iteration, score, state), self._unsaved = self._unsaved, None
        job.timer.enter("save")
        try:
            if self._folder.checkpoint and self._folder.checkpoint.iteration == iteration:
                # It was saved before its evaluation, and its weights have not changed since.
                score = score if iteration >= self._scores_from else None
                checkpoint = self._folder.amend(score, state["trainer"], self._settings.keep_checkpoints)
            else:
                checkpoint = self._write(iteration, score, state)
        except Exception as error:  # on a full disk, a tokenizer raises a plain Exception
            if isinstance(error, WorkerDiedError) or is_out_of_memory(error):
                raise
            last = self._folder.checkpoint
            raise RunError(
                f"Cannot save iteration {iteration}: {write_failure(error)}\n"
                + (f"{last.path} is whole. {how_to_resume(job.config)}" if last else "")
            ) from error
        self._best = best_checkpoint([self._best, checkpoint] if self._best else [checkpoint])
        self._saved_at = time.monotonic()
        best = ", the best by evaluation" if self._best is checkpoint else ""
        job.note(f"Saved {checkpoint.path} in {self._saved_at - start:.1f}s{best}")

    def rescue(self) -> None:
        """Saves what can be saved of a run that is ending. Why it ends stays the error to show."""
        if self.can_save:
            try:
                self.save()
            except Exception as error:
                self._job.note(str(error) if isinstance(error, RunError) else f"Cannot save: {error}")

    def _write(self, iteration: int, score: float | None, state: Mapping[str, Any]) -> Checkpoint:
        job = self._job
        with job.stopping.timing("save"), self._folder.draft_checkpoint() as draft:
            for name, role in self._roles.items():
                role.apply(save_engine, draft / name, state["has_optimizer"] and role.steps > 0)
                form, files = job.stored_forms[name], job.tokenizer_files
                write_description(
                    name, role.settings, role.architecture, form, files, job.generation, draft / name
                )
                write_files(self._adapter_files.get(name, {}), draft / name)
            if self._in_flight:
                write_in_flight(draft, self._in_flight)
            return self._folder.publish(draft, iteration, score, state, self._settings.keep_checkpoints)

    def _steps(self) -> dict[str, int]:
        return {name: role.steps for name, role in self._roles.items()}
