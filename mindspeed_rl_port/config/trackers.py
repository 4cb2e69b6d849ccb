"""The keys on where metrics go."""

from mindspeed_rl_port.config.fields import Section


class TrackerSettings(Section):
    use_tensorboard: bool = True
