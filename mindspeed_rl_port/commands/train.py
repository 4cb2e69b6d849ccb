"""`msrl train`: check everything that can be checked, start the workers, and run the algorithm's loop."""

from contextlib import ExitStack
from pathlib import Path

from mindspeed_rl_port.cluster import torchrun
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.commands.quiet import quiet_libraries
from mindspeed_rl_port.config.schema import Config
from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.devices.select import choose_device
from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.rewards.grader import Grader
from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.tracking.run_folder import RunFolder
from mindspeed_rl_port.tracking.timer import PhaseTimer
from mindspeed_rl_port.trainers.offline import OfflineTrainer
from mindspeed_rl_port.trainers.on_policy import OnPolicyTrainer
from mindspeed_rl_port.trainers.roles import start_roles
from mindspeed_rl_port.trainers.run import Run
from mindspeed_rl_port.trainers.setup import describe_roles, load_tokenizer, open_sources


def run(config: Config) -> int:
    quiet_libraries()
    if torchrun.is_follower():
        torchrun.serve()
        return 0
    with Cluster(choose_device(config.actor.device)) as cluster:
        train(config, cluster)
    return 0


def train(config: Config, cluster: Cluster, worker: type[Worker] = Worker) -> None:
    rl, settings = config.rl, config.actor
    with ExitStack() as stack:
        display = stack.enter_context(Display(settings.train_iters))
        architectures = describe_roles(config, display.note)
        tokenizer = load_tokenizer(config)
        examples = load_examples(config, tokenizer)
        grader = None
        if config.on_policy and rl.rule_reward:
            grader = stack.enter_context(
                Grader(rl.verifier_function, rl.verifier_weight, rl.verifier_parallel, rl.verifier_timeout)
            )
        for name in (rl.policy_loss, rl.adv_estimator):
            if ":" in name:
                load_function(name)
        sources = open_sources(config, architectures, tokenizer)
        kept = [
            Path(path) for role in config.roles.values() for path in (role.load, role.tokenizer_name_or_path)
        ]
        folder = stack.enter_context(
            RunFolder(settings.save, config.to_yaml(), settings.resume, rl.use_tensorboard, kept)
        )
        for notice in (
            *examples.notices,
            *(n for source in sources.values() for n in source.notices),
            *folder.notices,
        ):
            display.note(notice)
        display.note(
            f"{config.algorithm.upper()} on {settings.load}: {settings.num_ranks} {cluster.device} rank(s), "
            f"{len(examples.train)} training rows, {len(examples.valid)} held out. Writing to {folder.path}"
        )

        run = Run(
            config,
            tokenizer,
            start_roles(config, sources, cluster, worker),
            folder,
            display,
            PhaseTimer(display.phase),
            stack.enter_context(Monitor(config, folder.path, display.note)),
        )
        trainer = (
            OnPolicyTrainer(run, examples, grader) if config.on_policy else OfflineTrainer(run, examples)
        )
        trainer.fit()
        run.export()
