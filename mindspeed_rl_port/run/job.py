"""What training and evaluating start from: inputs that have been checked, the terminal, and the signals."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from mindspeed_rl_port.cluster.logs import own_terminal
from mindspeed_rl_port.config.hccl import hccl_notices
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.data.load import Splits, load_examples
from mindspeed_rl_port.devices.select import device_notices
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.estimate import verdict
from mindspeed_rl_port.rewards.grader import Grader
from mindspeed_rl_port.rollout.backend import choose_backend
from mindspeed_rl_port.run.identity import Identity, identify
from mindspeed_rl_port.run.pins import Pins, pin_inputs
from mindspeed_rl_port.run.setup import describe_roles, generation_settings, load_tokenizer, open_sources
from mindspeed_rl_port.run.stopping import Stopping
from mindspeed_rl_port.storage.checkpoints import Checkpoint
from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.timer import PhaseTimer
from mindspeed_rl_port.weights.source import WeightSource


@dataclass
class Job:
    """It outlives a restart of the workers."""

    config: Config
    pins: Pins
    architectures: Mapping[str, Mapping[str, Any]]  # each role's config.json
    sources: Mapping[str, WeightSource]
    tokenizer: PreTrainedTokenizerBase
    generation: Mapping[str, Any]  # read at start-up, since `load` may be gone by the time of a save
    examples: Splits
    grader: Grader | None
    display: Display
    timer: PhaseTimer
    stopping: Stopping

    @property
    def stop_ids(self) -> list[int]:
        return list(self.generation["eos_token_id"])

    @cached_property
    def identity(self) -> Identity:
        return identify(
            self.config, self.architectures, self.sources, self.examples, self.stop_ids, self.pins
        )

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Shows and times a part of the work, unless a signal has come and the work can be left undone."""
        self.check_stop()
        with self.timer(name):
            yield

    def check_stop(self) -> None:
        self.stopping.abandon_if_signalled()

    def note(self, text: str) -> None:
        self.display.note(text)

    def note_inputs(self) -> None:
        of_models = (notice for source in self.sources.values() for notice in source.notices)
        for notice in dict.fromkeys((*self.examples.notices, *of_models)):
            self.note(notice)


@contextmanager
def open_job(config: Config, device: str, continued: Checkpoint | None = None) -> Iterator[Job]:
    """Checks all that can be checked before a worker starts, the quickest first."""
    with ExitStack() as stack:
        stack.enter_context(own_terminal())
        stopping = stack.enter_context(Stopping(config.run.exit_duration_in_mins))
        display = stack.enter_context(Display(config.run.train_iters))
        for notice in (*runtime_environment(config)[1], *device_notices(config, device)):
            display.note(notice)
        if config.on_policy:
            config, choice = choose_backend(config, device)
            display.note(choice)
        config, pins = pin_inputs(config, continued, display.note)
        architectures = describe_roles(config, display.note)
        shapes = {name: shape_of(fields) for name, fields in architectures.items()}
        for notice in hccl_notices(config, shapes["actor"], device):
            display.note(notice)
        if config.trained_roles:
            display.note(verdict(config, shapes, device))
        tokenizer = load_tokenizer(config)
        examples = load_examples(config, tokenizer, pins.reading)
        rl, grader = config.rl, None
        if config.on_policy and rl.rule_reward:
            grader = stack.enter_context(
                Grader(rl.verifier_function, rl.verifier_weight, rl.verifier_parallel, rl.verifier_timeout)
            )
        for name in (rl.policy_loss, rl.adv_estimator):
            if ":" in name:
                load_function(name)
        sources = open_sources(config, architectures, tokenizer)
        generation = generation_settings(config.actor, tokenizer)
        timer = PhaseTimer(display.phase)
        yield Job(
            config,
            pins,
            architectures,
            sources,
            tokenizer,
            generation,
            examples,
            grader,
            display,
            timer,
            stopping,
        )
