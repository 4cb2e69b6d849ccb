"""The keys on saving and resuming."""

from typing import Literal

from mindspeed_rl_port.config.fields import Section


class SavingSettings(Section):
    save: str = ""  # unset: runs/<config name>
    resume: Literal["auto", "never"] = "auto"
