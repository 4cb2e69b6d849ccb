"""What training and evaluating start from: inputs that have been checked, the terminal, and the signals."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from mindspeed_rl_port.cluster.logs import own_terminal
from mindspeed_rl_port.config.hccl import hccl_notices
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.data.stop_tokens import turn_endings
from mindspeed_rl_port.data.templates import prompt_format
from mindspeed_rl_port.devices.delta_fla import tuning_notices
from mindspeed_rl_port.devices.select import device_notices
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.estimate import verdict
from mindspeed_rl_port.rewards.grader import Grader
from mindspeed_rl_port.rollout.backend import choose_backend
from mindspeed_rl_port.run.identity import identify
from mindspeed_rl_port.run.pins import pin_inputs
from mindspeed_rl_port.run.positions import beyond_positions
from mindspeed_rl_port.run.setup import describe_roles, load_tokenizer, open_sources, refuse_media
from mindspeed_rl_port.run.stopping import Stopping
from mindspeed_rl_port.storage.checkpoints import Checkpoint
from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.timer import PhaseTimer
from mindspeed_rl_port.weights.export import generation_settings
from mindspeed_rl_port.weights.stored_form import StoredForm
from mindspeed_rl_port.weights.tokenizer_files import tokenizer_files


class Job:
    """It outlives a restart of the workers, and lasts until `cleanup` closes."""

    def __init__(self, config: Config, device: str, continued: Checkpoint | None, cleanup: ExitStack) -> None:
        """Checks all that can be checked before a worker starts, the quickest first."""
        cleanup.enter_context(own_terminal())
        self.stopping = cleanup.enter_context(Stopping(config.run.exit_duration_in_mins))
        self.display = cleanup.enter_context(Display(config.run.train_iters))
        self.timer = PhaseTimer(self.display.phase)
        self.check_saving: Callable[[], None] = lambda: None  # raises if a background write has failed
        self.note(*runtime_environment(config)[1], *device_notices(config, device))
        if config.on_policy:
            config, choice = choose_backend(config, device)
            self.note(choice)
        config, pins = pin_inputs(config, continued, self.note)
        self.config, self.reading, rl = config, pins.reading, config.rl
        self.continued = continued  # another run's checkpoint, which this one goes on from

        architectures = describe_roles(config.replace(run={"device": device}), self.note)
        self.shapes = {name: shape_of(fields) for name, fields in architectures.items()}
        self.note(*hccl_notices(config, self.shapes["actor"], device))
        self.note(*tuning_notices(device, (config.roles[name] for name, s in self.shapes.items() if s.delta)))
        if config.trained_roles:
            self.note(verdict(config, self.shapes, device))

        self.tokenizer = load_tokenizer(config)
        self.examples = load_examples(config, self.tokenizer, pins.reading)
        refuse_media(self.examples, self.shapes["actor"])
        self.grader: Grader | None = None
        if config.on_policy and rl.rule_reward:
            self.grader = cleanup.enter_context(Grader(rl, config.references, "reward" in config.roles))
            for totals in (self.examples.train_totals, self.examples.valid_totals):
                if totals.sources:
                    self.grader.expect_columns(totals.columns)
            self.note(*self.grader.notices)
        for name in (rl.policy_loss, rl.adv_estimator, *(name for _, name in rl.agent_functions)):
            if ":" in name:
                load_function(name)

        self.sources = open_sources(config, architectures, self.tokenizer)
        # Read now, since `load` may be gone by the time of a save.
        self.generation = generation_settings(config.actor, self.tokenizer)
        self.stored_forms = {  # merging an adapter reads its base again
            name: StoredForm(self.sources[name].family)
            if role.has_adapters
            else self.sources[name].stored_form()
            for name, role in config.trained_roles.items()
        }
        self.stop_ids: list[int] = self.generation["eos_token_id"]
        if not (config.on_policy and pins.reading.every_row):  # a run of the first release samples as it did
            self._stop_at_turn_endings(pins.reading)
        self.tokenizer_files = tokenizer_files(self.tokenizer)
        if config.trains:  # now, since the user's code may be edited while the workers start
            self.identity = identify(config, self.sources, self.examples, self.stop_ids)
            self.identity["pins"] = pins.as_json()

    def _stop_at_turn_endings(self, reading: Reading) -> None:
        """A base model's EOS is not the token with which its template ends a reply."""
        chat = prompt_format(self.tokenizer, self.config.data, reading)
        if added := sorted(turn_endings(self.tokenizer, chat, self.examples.train) - set(self.stop_ids)):
            self.stop_ids = self.generation["eos_token_id"] = sorted(self.stop_ids + added)
            tokens = " and ".join(self.tokenizer.convert_ids_to_tokens(added))
            self.note(f"A reply ends with {tokens}, so sampling and the exported model also stop there.")

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Shows and times a part of the work, unless a signal has come and the work can be left undone."""
        self.check_stop()
        with self.timer(name):
            yield

    def check_stop(self) -> None:
        self.check_saving()
        self.stopping.abandon_if_signalled()

    def note(self, *texts: str) -> None:
        for text in texts:
            self.display.note(text)

    def note_inputs(self) -> None:
        of_models = (notice for source in self.sources.values() for notice in source.notices)
        self.note(*self.examples.summary)
        if self.config.rl.uses_tools and (self.examples.train or self.examples.valid)[0].messages:
            self.note(
                "The tools' schemas, and any text from an environment's `reset`, are added to that prompt."
            )
        self.note(*dict.fromkeys((*self.examples.notices, *of_models)))
        fields = {name: source.fields for name, source in self.sources.items()}
        self.note(*beyond_positions(self.config, fields, self.examples.longest))
