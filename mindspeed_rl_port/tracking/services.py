"""wandb and SwanLab. Each start of training opens a run of its own there."""

import importlib
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import Stopped, UserError


class Wandb:
    offline = "WANDB_MODE=offline"

    def __init__(self, wandb: Any, config: Config, folder: Path) -> None:
        self._run = wandb.init(
            project=config.rl.wandb_project,
            name=config.rl.wandb_exp_name or folder.name,
            dir=str(Path(config.rl.wandb_save_dir or folder).expanduser()),
            config=yaml.safe_load(config.to_yaml()),
            settings=wandb.Settings(console="off"),  # capturing the terminal breaks the progress bar
        )

    def log(self, iteration: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=iteration, commit=True)

    def finish(self, error: BaseException | None) -> None:
        self._run.finish(exit_code=int(error is not None))


class SwanLab:
    offline = "rl_config.swanlab_mode=offline"

    def __init__(self, swanlab: Any, config: Config, folder: Path) -> None:
        self._swanlab, on_ctrl_c = swanlab, signal.getsignal(signal.SIGINT)
        swanlab.init(
            project=config.rl.swanlab_project,
            experiment_name=config.rl.swanlab_exp_name or folder.name,
            logdir=str(Path(config.rl.swanlab_save_dir or folder / "swanlog").expanduser()),
            config=yaml.safe_load(config.to_yaml()),
            mode=config.rl.swanlab_mode,
            on_online_error="raise",  # or it would go offline by itself
            settings=swanlab.Settings(terminal={"proxy_type": "none"}),
        )
        # Its own handler would close its run at Ctrl-C, ahead of the iteration that we still finish.
        if signal.getsignal(signal.SIGINT) is not on_ctrl_c:
            signal.signal(signal.SIGINT, on_ctrl_c)

    def log(self, iteration: int, metrics: Mapping[str, float]) -> None:
        self._swanlab.log(dict(metrics), step=iteration)

    def finish(self, error: BaseException | None) -> None:
        if error is None:
            self._swanlab.finish()
        else:
            state = "aborted" if isinstance(error, Stopped | KeyboardInterrupt) else "crashed"
            self._swanlab.finish(state=state, error=f"{type(error).__name__}: {error}")


Service = Wandb | SwanLab
SERVICES: dict[str, type[Service]] = {"wandb": Wandb, "swanlab": SwanLab}


def open_service(name: str, config: Config, folder: Path) -> Service:
    off = f"or set rl_config.use_{name}=false."
    try:
        library = importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"Cannot import {name} ({error}). Run `pip install {name}`, {off}") from None
    try:
        return SERVICES[name](library, config, folder)
    except Exception as error:  # each has its own types for a missing login or network
        fix = f"Run `{name} login`, set {SERVICES[name].offline}, {off}"
        raise UserError(f"Cannot start {name}: {error}\n{fix}") from None
