"""RL post-training for language models on megatron-core and Ray."""

from mindspeed_rl_port.api import Result, evaluate, train
from mindspeed_rl_port.errors import RunError, UserError

__all__ = ["Result", "RunError", "UserError", "evaluate", "train"]
