"""wandb and SwanLab. Each start of training opens a run of its own there."""

import importlib
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.errors import Stopped, UserError


@dataclass(frozen=True)
class Service:
    name: str
    log: Callable[[int, Mapping[str, float]], object]
    finish: Callable[[BaseException | None], object]  # takes what ended the run


def open_service(name: str, config: Config, folder: Path) -> Service:
    off = f"or set rl_config.use_{name}=false."
    try:
        library = importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"Cannot import {name} ({error}). Run `pip install {name}`, {off}") from None
    try:
        return SERVICES[name](library, config, folder)
    except Exception as error:  # each has its own types for a missing login or network
        offline = "WANDB_MODE=offline" if name == "wandb" else "rl_config.swanlab_mode=offline"
        raise UserError(f"Cannot start {name}: {error}\nRun `{name} login`, set {offline}, {off}") from None


def _wandb(wandb: Any, config: Config, folder: Path) -> Service:
    rl = config.rl
    run = wandb.init(
        project=rl.wandb_project,
        name=rl.wandb_exp_name or folder.name,
        dir=str(Path(rl.wandb_save_dir or folder).expanduser()),
        config=yaml.safe_load(config.to_yaml()),
        settings=wandb.Settings(console="off"),  # capturing the terminal breaks the progress bar
    )
    return Service(
        "wandb",
        lambda iteration, metrics: run.log(dict(metrics), step=iteration, commit=True),
        lambda error: run.finish(exit_code=int(error is not None)),
    )


def _swanlab(swanlab: Any, config: Config, folder: Path) -> Service:
    rl = config.rl
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    swanlab.init(
        project=rl.swanlab_project,
        experiment_name=rl.swanlab_exp_name or folder.name,
        logdir=str(Path(rl.swanlab_save_dir or folder / "swanlog").expanduser()),
        config=yaml.safe_load(config.to_yaml()),
        mode=rl.swanlab_mode,
        on_online_error="raise",  # or it would go offline by itself
        settings=swanlab.Settings(terminal={"proxy_type": "none"}),
    )
    # Its own handler would close its run at Ctrl-C, ahead of the iteration that we still finish.
    if signal.getsignal(signal.SIGINT) is not on_ctrl_c:
        signal.signal(signal.SIGINT, on_ctrl_c)

    def finish(error: BaseException | None) -> None:
        if error is None:
            swanlab.finish()
        else:
            state = "aborted" if isinstance(error, Stopped | KeyboardInterrupt) else "crashed"
            swanlab.finish(state=state, error=f"{type(error).__name__}: {error}")

    return Service(
        "swanlab",
        lambda iteration, metrics: swanlab.log(dict(metrics), step=iteration),
        finish,
    )


SERVICES = {"wandb": _wandb, "swanlab": _swanlab}
