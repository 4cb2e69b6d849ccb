"""The keys on where metrics go."""

from typing import Literal

from mindspeed_rl_port.config.schema.fields import Section


class TrackerSettings(Section):
    use_tensorboard: bool = True
    use_wandb: bool = False
    wandb_project: str = "msrl"
    wandb_exp_name: str | None = None  # unset: the run folder's name
    wandb_save_dir: str | None = None  # unset: the run folder
    use_swanlab: bool = False
    swanlab_mode: Literal["cloud", "online", "local", "offline", "disabled"] | None = None
    swanlab_project: str = "msrl"
    swanlab_exp_name: str | None = None
    swanlab_save_dir: str | None = None
