"""The keys that choose a role's kernels."""

from mindspeed_rl_port.config.fields import Section


class KernelSettings(Section):
    pass
