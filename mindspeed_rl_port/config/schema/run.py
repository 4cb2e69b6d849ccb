"""The keys on saving, resuming and faults."""

from typing import Literal

from mindspeed_rl_port.config.schema.fields import Count, NonNegative, Positive, Section, Size


class SavingSettings(Section):
    save: str = ""  # unset: runs/<config name>
    resume: Literal["auto", "never", "allow_changes"] = "auto"
    # These two matter only when `load` names a checkpoint and `save` holds none yet.
    finetune: bool = True
    no_load_optim: bool = False

    save_interval: Count = 0  # iterations. 0: off
    save_interval_minutes: NonNegative = 30.0  # 0: off
    keep_checkpoints: Size = 2  # besides the best by evaluation
    no_save_optim: bool = False
    exit_duration_in_mins: Positive | None = None

    max_restarts: Count = 3  # in a row, with no new checkpoint in between
    hang_timeout_minutes: Positive = 120.0
