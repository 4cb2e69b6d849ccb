"""A run on one start of its workers. It counts the iterations, and evaluates, records, saves and stops."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from typing import Any

from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.config.criterion import criterion_of
from mindspeed_rl_port.engine.links import describe_links
from mindspeed_rl_port.engine.role import Role, start_roles, worker_groups
from mindspeed_rl_port.engine.training_state import seed_dropout
from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.errors import Stopped, UserError, WorkerDiedError
from mindspeed_rl_port.run.job import Job
from mindspeed_rl_port.run.resuming import groups_in_flight, sources_at
from mindspeed_rl_port.run.saved_groups import SavedGroup
from mindspeed_rl_port.run.saving import Saver
from mindspeed_rl_port.run.stopping import Abandoned
from mindspeed_rl_port.storage.checkpoints import Checkpoint, DamagedError, scratch
from mindspeed_rl_port.storage.files import for_json
from mindspeed_rl_port.storage.loop_state import LoopState
from mindspeed_rl_port.storage.run_folder import RunFolder
from mindspeed_rl_port.tracking.metrics import Metrics, throughput, trainers_idle_share
from mindspeed_rl_port.tracking.monitor import Monitor

Evaluate = Callable[[int], Metrics]  # takes the iteration


class Run:
    def __init__(
        self, job: Job, folder: RunFolder, roles: dict[str, Role], monitor: Monitor, start: Checkpoint | None
    ) -> None:
        self.job, self.config, self.folder, self.roles = job, job.config, folder, roles
        self.saver = Saver(job, folder, roles)
        self.state = LoopState.restored(start.state["trainer"] if start else {}, job.config.rl)
        self.resumed_after = start.iteration if start else 0
        self._monitor, self._start = monitor, start
        self._evaluate: Evaluate | None = None
        self._began = 0.0
        self.in_flight: list[SavedGroup] = []
        if start:
            self.saver.restore(start)
            self.in_flight = groups_in_flight(job, start, self.state)

    def iterations(self, evaluate: Evaluate) -> Iterator[int]:
        """Those left to train, each of which the caller ends with `record`.

        They end with a checkpoint: at the last iteration, on a signal, or ahead of the deadline.
        """
        self._evaluate = evaluate if self.job.examples.valid else None
        start, saver, stopping = self._start, self.saver, self.job.stopping
        if start and start is self.folder.checkpoint and start.unfinished:
            saved = start.state["trainer"]["unfinished"]
            self._finish(start.iteration, {name: math.nan if v is None else v for name, v in saved.items()})
            saver.save()
        for iteration in range(start.iteration + 1 if start else 0, self.config.run.train_iters + 1):
            with stopping.timing("iteration"):
                if iteration == 0:
                    self._finish(0, {"ranks": self.config.actor.layout.num_ranks})
                else:
                    self._begin(iteration)
                    yield iteration
            if saver.is_due:
                saver.save()
            # Every launch gets at least one iteration done, however near its deadline.
            if stopping.signal or (iteration > 0 and stopping.out_of_time(saver.is_saving)):
                if saver.can_save:
                    saver.save()
                break
        saver.wait()

    def next_examples(self) -> list[Any]:
        """The next global_batch_size rows of the training data."""
        examples = self.job.examples.at(self.state.position, self.config.run.global_batch_size, self.config)
        self.state.position += len(examples)
        return examples

    def record(self, iteration: int, metrics: Metrics) -> None:
        timings = self.job.timer.pop() | {"timing/all": time.perf_counter() - self._began}
        metrics = {"ranks": self.config.actor.layout.num_ranks} | metrics | timings
        # From here on it can be saved, whatever becomes of its evaluation and its log.
        unfinished = asdict(self.state) | {"unfinished": for_json(metrics)}
        self.saver.note_iteration(iteration, metrics, unfinished, self.in_flight)
        self._finish(iteration, metrics)

    def _begin(self, iteration: int) -> None:
        for group in worker_groups(self.roles):
            group.call_all("begin_iteration", iteration)
        for name, role in self.config.trained_roles.items():
            if role.hidden_dropout:
                self.roles[name].apply(seed_dropout, self.config.run.seed, iteration)
        self._began = time.perf_counter()

    def _finish(self, iteration: int, metrics: Metrics) -> None:
        """Evaluates and logs an iteration. A trained one is logged even if its evaluation fails."""
        settings = self.config.run
        on_interval = settings.eval_interval and iteration % settings.eval_interval == 0
        try:
            if self._evaluate and (on_interval or iteration in (0, settings.train_iters)):
                with self.job.phase("eval"):
                    scores = self._evaluate(iteration)
                metrics = metrics | scores | self.job.timer.pop()
        except BaseException:
            if iteration > 0:
                self._log(iteration, metrics)
            raise
        if iteration > 0 or self._evaluate:
            self._log(iteration, metrics)
        self.saver.note_iteration(iteration, metrics, asdict(self.state), self.in_flight)
        self._check_criterion(iteration, [name for name in metrics if name.startswith("eval/")])

    def _check_criterion(self, iteration: int, evaluated: list[str]) -> None:
        """Only an evaluation shows which sources and verifiers' keys there are."""
        if evaluated and (metric := criterion_of(self.config).among(evaluated).metric) not in evaluated:
            problem = f"metric_for_best_checkpoint is {metric}, but evaluation gave {', '.join(evaluated)}."
            if iteration == 0:
                raise UserError(f"{problem} Name one of those.")
            self.job.note(f"{problem} This iteration cannot be the best.")

    def _log(self, iteration: int, metrics: Metrics) -> None:
        metrics = metrics | throughput(metrics) | trainers_idle_share(metrics)
        self.folder.log_metrics(iteration, metrics)
        self.job.display.iteration(iteration, metrics)
        self._monitor.log(iteration, metrics)
        for name in self.config.trained_roles:
            if not math.isfinite(metrics.get(f"{name}/grad_norm", 0.0)):
                self.job.note(f"The {name}'s gradient was not finite, so that update was skipped.")


@contextmanager
def start_run(
    job: Job, folder: RunFolder, cluster: Cluster, worker: type[Worker], restarted: bool
) -> Iterator[Run]:
    """Starts the workers. However the block is left, the last whole iteration is saved first."""
    start = folder.checkpoint or job.continued
    job.timer.enter("start")
    with Monitor(job.config, folder.path, job.note, restarted) as monitor, scratch(folder.path) as stacks:
        cluster.watch(60 * job.config.run.hang_timeout_minutes, stacks, folder.path / "logs")
        roles = start_roles(job.config, sources_at(job, start), cluster, worker)
        for group in worker_groups(roles):
            job.note(*dict.fromkeys(notice for own in group.call_all("notices") for notice in own))
            if group.size > 1 and cluster.device != "cpu":
                job.note(describe_links(group.call_all("bandwidths")))
        run = Run(job, folder, roles, monitor, start)
        job.check_saving = run.saver.check
        deferring = job.stopping.deferred(lambda: run.saver.weights_unchanged)
        with deferring, closing(run.saver), suppress(Abandoned):
            try:
                yield run
            except (Stopped, DamagedError):  # a second Ctrl-C, or state that is not to be trusted
                raise
            except BaseException as error:
                run.saver.rescue(after_a_death=isinstance(error, WorkerDiedError))
                raise
        job.stopping.raise_if_signalled()
