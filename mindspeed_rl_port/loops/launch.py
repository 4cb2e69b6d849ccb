"""Training and evaluating, from a config to its result, in this process."""

from contextlib import ExitStack
from functools import partial

from mindspeed_rl_port.agents.choose import open_player
from mindspeed_rl_port.agents.collector import Collector
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.role import OptimizerConfig
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.loops import offline, on_policy
from mindspeed_rl_port.loops.evaluation import evaluate_policy, show_again
from mindspeed_rl_port.run.folder import (
    conclude,
    final_checkpoint,
    introduce,
    open_evaluation_folder,
    open_folder,
)
from mindspeed_rl_port.run.job import Job
from mindspeed_rl_port.run.restarts import with_restarts
from mindspeed_rl_port.run.resuming import starting_point
from mindspeed_rl_port.run.run import start_run
from mindspeed_rl_port.run.sampling import open_rollout
from mindspeed_rl_port.storage.checkpoints import scratch
from mindspeed_rl_port.tracking.metrics import Metrics
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.tracking.services import SERVICES


def train(config: Config, cluster: Cluster, worker: type[Worker] = Worker) -> None:
    config, continued = starting_point(config)
    with ExitStack() as cleanup:
        job = Job(config, cluster.device, continued, cleanup)
        player = open_player(job, cleanup)
        loop = partial(on_policy.train, player=player, cluster=cluster) if config.on_policy else offline.train
        folder = cleanup.enter_context(open_folder(job))

        def attempt(restarted: bool) -> None:
            with start_run(job, folder, cluster, worker, restarted) as run:
                loop(run)

        if last := final_checkpoint(job, folder):
            show_again(job.display, last.state["trainer"].get("evaluation"))
            job.note(
                f"The run in {folder.path} has already finished, at iteration {last.iteration}. To train on, "
                "raise megatron_training.train_iters. To start over, set megatron_training.resume=never."
            )
        else:
            introduce(job, folder, cluster.device)
            with_restarts(job, folder, cluster, attempt)
        conclude(job, folder)


def evaluate(config: Config, cluster: Cluster, worker: type[Worker] = Worker) -> Metrics:
    """Scores `load` on the held-out rows, as a run does before its first iteration."""
    if config.algorithm == "dpo" and config.roles["ref"].load == config.actor.load:
        raise UserError(
            "DPO scores a model against its reference, which here is the model itself. "
            "Set megatron_training.ref_model to the model that training began with."
        )
    with ExitStack() as cleanup:
        job = Job(_for_evaluation(config), cluster.device, None, cleanup)
        if not job.examples.valid:
            raise UserError(
                "There are no held-out rows to evaluate. Set megatron_training.valid_data_path, or give "
                "data_path a validation share with split. eval_iters must not be 0."
            )
        player = open_player(job, cleanup)
        folder = cleanup.enter_context(open_evaluation_folder(job))
        monitor = cleanup.enter_context(Monitor(job.config, folder.path, job.note))
        stacks = cleanup.enter_context(scratch(folder.path))
        cluster.watch(60 * config.run.hang_timeout_minutes, stacks, folder.path / "logs")
        cleanup.callback(cluster.stop_groups)
        roles = start_roles(job.config, job.sources, cluster, worker)
        if config.on_policy:
            rollout = cleanup.enter_context(open_rollout(job, cluster, roles["actor"], 0))
            with Collector(job, rollout, roles.get("reward"), player) as collector:
                scores, _ = evaluate_policy(collector, roles.get("teacher"), folder, 0)
        else:
            scores = offline.Objective(job, roles).evaluate()
        folder.log_metrics(0, scores)
        monitor.log(0, scores)
        job.display.scores(scores)
        return scores


def _for_evaluation(config: Config) -> Config:
    """With the roles that a score depends on, none of them trained, and with no tracker and no resuming."""
    judges = ("reward", "teacher") if config.on_policy else ("ref",)
    scoring = [name for name in ("actor", *judges) if name in config.roles]
    roles = {name: config.roles[name].replace(optimizer=OptimizerConfig()) for name in scoring}
    data = {"data_path": ""} if config.data.valid_data_path else {}
    trackers = {f"use_{name}": False for name in (*SERVICES, "tensorboard")}
    return config.replace(roles=roles, data=data, rl=trackers, run={"resume": "never"}, trains=False)
