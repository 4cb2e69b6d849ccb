"""`msrl eval`: scores a model on the held-out rows."""

from mindspeed_rl_port import controller
from mindspeed_rl_port.config.schema.config import Config


def run(config: Config) -> int:
    controller.run("evaluate", config)
    return 0
