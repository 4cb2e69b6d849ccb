"""What the ranks of most tests need. The fork server imports it once, to spare each rank up to a second."""

import pytest  # noqa: F401
import transformers.models.deepseek_v3.modeling_deepseek_v3
import transformers.models.llama.modeling_llama
import transformers.models.qwen2.modeling_qwen2
import transformers.models.qwen3.modeling_qwen3
import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401

import simulator.cluster  # noqa: F401
import tests.support.recorded_run  # noqa: F401
from mindspeed_rl_port.cluster.forked import _start_server


def start_fork_server():
    _start_server(start_fork_server)
