"""wandb and SwanLab. Each start of training opens a run of its own there."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mindspeed_rl_port.config.schema import Config
from mindspeed_rl_port.errors import UserError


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
    swanlab.init(
        project=rl.swanlab_project,
        experiment_name=rl.swanlab_exp_name or folder.name,
        logdir=str(Path(rl.swanlab_save_dir or folder / "swanlog").expanduser()),
        config=yaml.safe_load(config.to_yaml()),
        mode=rl.swanlab_mode,
    )
    return Service(
        "swanlab",
        lambda iteration, metrics: swanlab.log(dict(metrics), step=iteration),
        lambda error: swanlab.finish(),
    )


SERVICES = {"wandb": _wandb, "swanlab": _swanlab}
