"""The keys on where metrics go."""

from typing import Literal

from mindspeed_rl_port.config.schema.fields import Neutral, Section


class TrackerSettings(Section):
    use_tensorboard: Neutral[bool] = True
    use_wandb: Neutral[bool] = False
    wandb_project: Neutral[str] = "msrl"
    wandb_exp_name: Neutral[str | None] = None  # unset: the run folder's name
    wandb_save_dir: Neutral[str | None] = None  # unset: the run folder
    use_swanlab: Neutral[bool] = False
    swanlab_mode: Neutral[Literal["cloud", "online", "local", "offline", "disabled"] | None] = None
    swanlab_project: Neutral[str] = "msrl"
    swanlab_exp_name: Neutral[str | None] = None
    swanlab_save_dir: Neutral[str | None] = None
