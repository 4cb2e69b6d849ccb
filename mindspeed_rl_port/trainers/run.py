"""What both loops share: counting iterations, evaluating, logging, saving and stopping."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from mindspeed_rl_port.config.schema import Config
from mindspeed_rl_port.engine.checkpoints import seed_dropout
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.tracking.checkpoints import Checkpoint
from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.tracking.run_folder import RunFolder
from mindspeed_rl_port.tracking.timer import PhaseTimer
from mindspeed_rl_port.trainers.identity import Identity
from mindspeed_rl_port.trainers.metrics import Metrics, throughput
from mindspeed_rl_port.trainers.roles import Role
from mindspeed_rl_port.trainers.saving import Saver
from mindspeed_rl_port.trainers.stopping import Stopping

Evaluate = Callable[[int], Metrics]


class Trainer(Protocol):
    def iterate(self, iteration: int) -> Metrics: ...

    def state(self) -> dict[str, Any]:
        """All that later iterations depend on, besides the engines, as JSON."""

    def restore(self, state: Mapping[str, Any]) -> None: ...


class _Abandon(BaseException):
    """Leaves an iteration that has changed no weight yet."""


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
        saver, last = Saver(self), self.config.actor.train_iters
        if self.start:
            saver.restore(self.start)
            trainer.restore(self.start.state["trainer"])
        first = self.start.iteration + 1 if self.start else 0

        def before_phase(phase: str) -> None:
            if self.stopping.signal and self._steps() == steps_at_start:
                raise _Abandon

        with self.stopping.deferred(), suppress(_Abandon):
            for iteration in range(first, last + 1):
                steps_at_start = self._steps()
                try:
                    with self.stopping.timing("iteration"), self.timer.watched_by(before_phase):
                        metrics = self._iterate(iteration, trainer, evaluate)
                except (_Abandon, RunError, UserError):
                    saver.rescue()
                    raise
                saver.note_iteration(iteration, metrics, trainer.state())
                # Every launch gets at least one iteration done, however near its deadline.
                stop = self.stopping.signal or (iteration > 0 and self.stopping.out_of_time)
                if saver.is_due or (stop and saver.can_save):
                    saver.save()
                if stop:
                    break
        self.stopping.raise_if_signalled()

    def _steps(self) -> list[int]:
        return [role.steps for role in self.roles.values()]

    def _iterate(self, iteration: int, trainer: Trainer, evaluate: Evaluate | None) -> Metrics:
        settings = self.config.actor
        metrics: Metrics = {"ranks": settings.num_ranks}
        if iteration > 0:
            for group in dict.fromkeys(role.group for role in self.roles.values()):
                group.call_all("begin_iteration", iteration)
            for name, role in self.config.trained_roles.items():
                if role.hidden_dropout:
                    self.roles[name].apply(seed_dropout, iteration)
            with self.timer("all"):
                metrics |= trainer.iterate(iteration)
        on_interval = settings.eval_interval and iteration % settings.eval_interval == 0
        if evaluate and (on_interval or iteration in (0, settings.train_iters)):
            with self.timer("eval"):
                metrics |= evaluate(iteration)
        metrics |= self.timer.pop()
        metrics |= throughput(metrics)
        if iteration > 0 or evaluate:
            self.folder.log_metrics(iteration, metrics)
            self.display.iteration(iteration, metrics)
            self.monitor.log(iteration, metrics)
        for name in self.config.trained_roles:
            if not math.isfinite(metrics.get(f"{name}/grad_norm", 0.0)):
                self.display.note(f"The {name}'s gradient was not finite, so that update was skipped.")
        return metrics
