"""What both loops share: counting iterations, evaluating, logging, saving and stopping."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.engine.training_state import seed_dropout
from mindspeed_rl_port.errors import Stopped
from mindspeed_rl_port.loops.metrics import Metrics, throughput
from mindspeed_rl_port.run.identity import Identity
from mindspeed_rl_port.run.saving import Saver
from mindspeed_rl_port.run.stopping import Abandoned, Stopping
from mindspeed_rl_port.storage.checkpoints import Checkpoint, DamagedError
from mindspeed_rl_port.storage.run_folder import RunFolder
from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.tracking.timer import PhaseTimer

Evaluate = Callable[[int], Metrics]


class Trainer(Protocol):
    def iterate(self, iteration: int) -> Metrics: ...

    def state(self) -> dict[str, Any]:
        """All that later iterations depend on, besides the engines, as JSON."""

    def restore(self, state: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class Job:
    """What outlives a restart of the workers."""

    config: Config
    tokenizer: PreTrainedTokenizerBase
    generation: Mapping[str, Any]  # read at start-up, since `load` may be gone by the time of a save
    identity: Identity
    folder: RunFolder
    display: Display
    timer: PhaseTimer
    stopping: Stopping


@dataclass(frozen=True)
class Run(Job):
    roles: Mapping[str, Role]
    monitor: Monitor
    start: Checkpoint | None

    def loop(self, trainer: Trainer, evaluate: Evaluate | None) -> None:
        """Ends with a checkpoint: at the last iteration, on a signal, or ahead of the deadline."""
        saver, last = Saver(self), self.config.run.train_iters
        if self.start:
            saver.restore(self.start)
            trainer.restore(self.start.state["trainer"])
        with self.stopping.deferred(), suppress(Abandoned):
            if self.start and self.start is self.folder.checkpoint and self.start.unfinished:
                saved = self.start.state["trainer"]["unfinished"]
                metrics = {name: math.nan if value is None else value for name, value in saved.items()}
                self._finish(self.start.iteration, metrics, trainer, evaluate, saver)
                saver.save()
            for iteration in range(self.start.iteration + 1 if self.start else 0, last + 1):
                with self._saving_on_error(saver), self.stopping.timing("iteration"):
                    metrics = {"ranks": self.config.actor.layout.num_ranks}
                    if iteration > 0:
                        metrics |= self._train(iteration, trainer)
                        # From here on it can be saved, whatever becomes of its evaluation and its record.
                        state = trainer.state() | {"unfinished": _as_json(metrics)}
                        saver.note_iteration(iteration, metrics, state)
                    self._finish(iteration, metrics, trainer, evaluate, saver)
                # Every launch gets at least one iteration done, however near its deadline.
                stop = self.stopping.signal or (iteration > 0 and self.stopping.out_of_time)
                if saver.is_due or (stop and saver.can_save):
                    saver.save()
                if stop:
                    break
        self.stopping.raise_if_signalled()

    def _steps(self) -> list[int]:
        return [role.steps for role in self.roles.values()]

    @contextmanager
    def _saving_on_error(self, saver: Saver) -> Iterator[None]:
        try:
            yield
        except (Stopped, DamagedError):  # a second Ctrl-C, or state that is not to be trusted
            raise
        except BaseException:
            try:
                saver.rescue()
            except Exception as error:  # why the run ends stays the error to show
                self.display.note(f"Cannot save: {error}")
            raise

    def _train(self, iteration: int, trainer: Trainer) -> Metrics:
        steps_at_start = self._steps()

        def before_phase(phase: str) -> None:
            if self._steps() == steps_at_start:
                self.stopping.abandon_if_signalled()

        for group in dict.fromkeys(role.group for role in self.roles.values()):
            group.call_all("begin_iteration", iteration)
        for name, role in self.config.trained_roles.items():
            if role.hidden_dropout:
                self.roles[name].apply(seed_dropout, self.config.run.seed, iteration)
        with self.timer.watched_by(before_phase), self.timer("all"):
            metrics = trainer.iterate(iteration)
        return metrics | self.timer.pop()

    def _finish(
        self, iteration: int, metrics: Metrics, trainer: Trainer, evaluate: Evaluate | None, saver: Saver
    ) -> None:
        """Evaluates and records an iteration. A trained one is recorded even if its evaluation fails."""
        settings = self.config.run
        on_interval = settings.eval_interval and iteration % settings.eval_interval == 0
        try:
            if evaluate and (on_interval or iteration in (0, settings.train_iters)):
                self.stopping.abandon_if_signalled()
                with self.timer("eval"):
                    metrics |= evaluate(iteration)
                metrics |= self.timer.pop()
        except BaseException:
            if iteration > 0:
                self._record(iteration, metrics)
            raise
        if iteration > 0 or evaluate:
            self._record(iteration, metrics)
        saver.note_iteration(iteration, metrics, trainer.state())

    def _record(self, iteration: int, metrics: Metrics) -> None:
        metrics |= throughput(metrics)
        self.folder.log_metrics(iteration, metrics)
        self.display.iteration(iteration, metrics)
        self.monitor.log(iteration, metrics)
        for name in self.config.trained_roles:
            if not math.isfinite(metrics.get(f"{name}/grad_norm", 0.0)):
                self.display.note(f"The {name}'s gradient was not finite, so that update was skipped.")


def _as_json(metrics: Metrics) -> dict[str, float | None]:
    numbers = {name: value if isinstance(value, int) else float(value) for name, value in metrics.items()}
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}
