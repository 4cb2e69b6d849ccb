"""RL post-training for language models on megatron-core and Ray."""

from mindspeed_rl_port.agents.tools.tool import OutageError, ToolError
from mindspeed_rl_port.api import Result, evaluate, train
from mindspeed_rl_port.errors import RunError, UserError

__version__ = "0.1.0"  # as in pyproject.toml. A checkout that is not installed has no metadata
__all__ = ["OutageError", "Result", "RunError", "ToolError", "UserError", "evaluate", "train"]
