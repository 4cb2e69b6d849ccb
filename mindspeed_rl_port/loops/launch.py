"""`msrl train`: check everything that can be checked, start the workers, and run the algorithm's loop."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from mindspeed_rl_port.cluster import torchrun
from mindspeed_rl_port.cluster.discover import open_cluster
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.cluster.logs import own_terminal
from mindspeed_rl_port.config.hccl import hccl_notices
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.data.load import Splits, load_examples
from mindspeed_rl_port.devices.select import device_notices
from mindspeed_rl_port.engine.links import describe_links
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.loops.evaluation import show_again
from mindspeed_rl_port.loops.offline import OfflineTrainer
from mindspeed_rl_port.loops.on_policy import OnPolicyTrainer
from mindspeed_rl_port.memory.disk import disk_warnings
from mindspeed_rl_port.memory.estimate import verdict
from mindspeed_rl_port.rewards.grader import Grader
from mindspeed_rl_port.rollout.backend import choose_backend
from mindspeed_rl_port.run.identity import identify
from mindspeed_rl_port.run.pins import pin_inputs
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.run.restarts import with_restarts
from mindspeed_rl_port.run.resuming import check_same_run, from_checkpoint, starting_point
from mindspeed_rl_port.run.run import Job, Run
from mindspeed_rl_port.run.setup import describe_roles, generation_settings, load_tokenizer, open_sources
from mindspeed_rl_port.run.stopping import Stopping, how_to_resume
from mindspeed_rl_port.storage.checkpoints import Checkpoint, scratch
from mindspeed_rl_port.storage.run_folder import RunFolder
from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.tracking.timer import PhaseTimer
from mindspeed_rl_port.weights.export import export
from mindspeed_rl_port.weights.source import WeightSource


def run(config: Config) -> int:
    quiet_libraries()
    if torchrun.is_follower():
        torchrun.serve()
        return 0
    with open_cluster(config.run.device) as cluster:
        train(config, cluster)
    return 0


def train(config: Config, cluster: Cluster, worker: type[Worker] = Worker) -> None:
    config, continued = starting_point(config)
    rl, settings = config.rl, config.run
    with ExitStack() as stack:
        stack.enter_context(own_terminal())
        stopping = stack.enter_context(Stopping(settings.exit_duration_in_mins))
        display = stack.enter_context(Display(settings.train_iters))
        for notice in (*runtime_environment(config)[1], *device_notices(config, cluster.device)):
            display.note(notice)
        if config.on_policy:
            config, choice = choose_backend(config, cluster.device)
            display.note(choice)
        config, pins = pin_inputs(config, continued, display.note)
        architectures = describe_roles(config, display.note)
        shapes = {name: shape_of(fields) for name, fields in architectures.items()}
        for notice in hccl_notices(config, shapes["actor"], cluster.device):
            display.note(notice)
        display.note(verdict(config, shapes, cluster.device))
        tokenizer = load_tokenizer(config)
        examples = load_examples(config, tokenizer, pins.reading)
        grader = None
        if config.on_policy and rl.rule_reward:
            grader = stack.enter_context(
                Grader(rl.verifier_function, rl.verifier_weight, rl.verifier_parallel, rl.verifier_timeout)
            )
        for name in (rl.policy_loss, rl.adv_estimator):
            if ":" in name:
                load_function(name)
        sources = open_sources(config, architectures, tokenizer)

        generation = generation_settings(config.actor, tokenizer)
        identity = identify(config, architectures, sources, examples, generation["eos_token_id"], pins)
        check = partial(check_same_run, config, identity, sources, display.note)
        if continued:
            _check_iterations_left(config, continued)
            check(continued)
        kept = [
            Path(path) for role in config.roles.values() for path in (role.load, role.tokenizer_name_or_path)
        ]
        folder = stack.enter_context(
            RunFolder(
                settings.save,
                config.to_yaml(),
                settings.resume,
                rl.use_tensorboard,
                kept,
                check,
                note=display.note,
            )
        )
        job = Job(
            config, tokenizer, generation, identity, folder, display, PhaseTimer(display.phase), stopping
        )
        if last := _finished(job):
            _say_finished(job, last)
        else:
            for warning in disk_warnings(config, shapes, folder.path, folder.saved_bytes):
                display.note(warning)
            _introduce(job, cluster, sources, examples)
            with_restarts(
                job, cluster, partial(_fit, job, cluster, worker, sources, examples, grader, continued)
            )
        _conclude(job)


def _fit(
    job: Job,
    cluster: Cluster,
    worker: type[Worker],
    sources: Mapping[str, WeightSource],
    examples: Splits[Any],
    grader: Grader | None,
    continued: Checkpoint | None,
    restarted: bool,
) -> None:
    config, start = job.config, job.folder.checkpoint or continued
    job.timer.enter("start")
    monitor = Monitor(config, job.folder.path, job.display.note, restarted)
    with monitor, scratch(job.folder.path) as stacks:
        cluster.watch(60 * config.run.hang_timeout_minutes, stacks, job.folder.path / "logs")
        roles = start_roles(config, from_checkpoint(sources, start), cluster, worker)
        for group in dict.fromkeys(role.group for role in roles.values()):
            if group.size > 1 and cluster.device != "cpu":
                job.display.note(describe_links(group.call_all("bandwidths")))
        run = Run(**vars(job), roles=roles, monitor=monitor, start=start)
        trainer = (
            OnPolicyTrainer(run, examples, grader) if config.on_policy else OfflineTrainer(run, examples)
        )
        trainer.fit()


def _finished(job: Job) -> Checkpoint | None:
    last = job.folder.checkpoint
    return last if last and last.iteration >= job.config.run.train_iters and not last.unfinished else None


def _check_iterations_left(config: Config, continued: Checkpoint) -> None:
    if continued.iteration >= config.run.train_iters:
        raise UserError(
            f"With finetune: false this run continues {continued.path}, which is at iteration "
            f"{continued.iteration} already. Raise train_iters, or set finetune: true to take only its "
            "weights."
        )


def _introduce(
    job: Job, cluster: Cluster, sources: Mapping[str, WeightSource], examples: Splits[Any]
) -> None:
    settings, note = job.config.run, job.display.note
    for notice in dict.fromkeys((*examples.notices, *(n for s in sources.values() for n in s.notices))):
        note(notice)
    if settings.no_save_optim:
        note("no_save_optim: checkpoints hold no optimizer state, so resuming will not be exact.")
    note(
        f"{job.config.algorithm.upper()} on {job.config.actor.load}: "
        f"{job.config.actor.layout.num_ranks} {cluster.device} rank(s), "
        f"{len(examples.train)} training rows, {len(examples.valid)} held out. Writing to {job.folder.path}"
    )


def _say_finished(job: Job, last: Checkpoint) -> None:
    show_again(job.display, last.state["trainer"].get("evaluation"))
    job.display.note(
        f"The run in {job.folder.path} has already finished, at iteration {last.iteration}. To train on, "
        "raise megatron_training.train_iters. To start over, set megatron_training.resume=never."
    )


def _conclude(job: Job) -> None:
    folder = job.folder
    if not (last := _finished(job)):
        job.display.note(f"Stopped ahead of exit_duration_in_mins. {how_to_resume(job.config)}")
        return
    if folder.exported != last.iteration:
        job.display.phase("export")
        with folder.replacing_weights(last.iteration) as draft:
            export(last.path / "actor", draft)
    job.display.note(f"Saved the model to {folder.path / 'hf'}")
