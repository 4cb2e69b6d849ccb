"""What both loops share: counting iterations, evaluating, logging and the final export."""

import copy
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from mindspeed_rl_port.config.schema import Config
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.models.families import FAMILIES
from mindspeed_rl_port.models.settings import training_dtype
from mindspeed_rl_port.models.source import SMALL_FILES, locate
from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.tracking.run_folder import RunFolder
from mindspeed_rl_port.tracking.timer import PhaseTimer
from mindspeed_rl_port.trainers.metrics import Metrics, throughput
from mindspeed_rl_port.trainers.roles import Role


@dataclass(frozen=True)
class Run:
    config: Config
    tokenizer: PreTrainedTokenizerBase
    roles: Mapping[str, Role]
    folder: RunFolder
    display: Display
    timer: PhaseTimer
    monitor: Monitor

    def loop(self, train: Callable[[int], Metrics], evaluate: Callable[[int], Metrics] | None) -> None:
        settings = self.config.actor
        for iteration in range(settings.train_iters + 1):
            metrics: Metrics = {"ranks": settings.num_ranks}
            if iteration > 0:
                for group in dict.fromkeys(role.group for role in self.roles.values()):
                    group.call_all("begin_iteration", iteration)
                with self.timer("all"):
                    metrics |= train(iteration)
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

    def export(self) -> None:
        """Writes `hf/`. Its config comes last, so a folder that was cut short does not load."""
        actor, target = self.roles["actor"], self.folder.hf_path
        self.display.phase("export")
        architecture = copy.deepcopy(actor.architecture)
        architecture.dtype = training_dtype(actor.settings)
        architecture.architectures = [FAMILIES[architecture.model_type].model.__name__]
        if hasattr(architecture, "num_mtp_layers"):
            architecture.num_mtp_layers = 0
        try:
            target.mkdir()
            actor.group.call_all("export", target)
            self.tokenizer.save_pretrained(target)
            generation = locate(actor.settings.load, SMALL_FILES) / "generation_config.json"
            if generation.exists():
                shutil.copyfile(generation, target / generation.name)
            architecture.save_pretrained(target)
        except OSError as error:
            raise RunError(f"Cannot write the weights to {target}: {error}") from error
        self.display.note(f"Saved the model to {target}")
