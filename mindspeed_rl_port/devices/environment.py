"""The variables that drivers, allocators and collective libraries read once, as they start.

Importing Megatron can start the driver. So this imports no torch, and runs before anything else does.
"""

import os
import re
from importlib.util import find_spec
from math import ceil

from mindspeed_rl_port.config.groups import layouts_may_differ
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.config.schema.config import Config

_DETERMINISTIC = {
    "cuda": {
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "NCCL_ALGO": "Ring",
        "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    },
    "npu": {"HCCL_DETERMINISTIC": "true", "CLOSE_MATMUL_K_SHIFT": "1"},
}
_HCCL_CONNECT_RANGE_S = (120, 7200)


def prepare_environment(config: Config, kind: str) -> None:
    """For the process of a rank on a device of this kind. Calling it again changes nothing."""
    os.environ.update(runtime_environment(config)[0])
    if kind == "auto":  # telling would take torch, and NVIDIA's variables do nothing on a CPU
        kind = "npu" if find_spec("torch_npu") else "cuda"
    if kind == "cpu":
        return
    for name, value in (_cuda_defaults if kind == "cuda" else _ascend_defaults)(config).items():
        os.environ.setdefault(name, value)
    if config.run.npu_deterministic:
        os.environ.update(_DETERMINISTIC[kind])
    if kind == "npu" and config.may_use_vllm and find_spec("vllm"):
        _keep_segments_fixed()


def _cuda_defaults(config: Config) -> dict[str, str]:
    defaults = {
        "NCCL_DEBUG": "WARN",  # or a failure leaves no cause in the rank's log
        "NVIDIA_TF32_OVERRIDE": "0",  # Transformer Engine would round fp32 products, the routers' among them
    }
    if any(role.layout.tensor_model_parallel_size > 1 for role in config.roles.values()):
        defaults["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # TP traffic overlaps only if kernels start in order
    return defaults


def _ascend_defaults(config: Config) -> dict[str, str]:
    """HCCL has limits of its own, of 2 and 31 minutes, and ignores the one that torch is given."""
    # The controller's limit passes first, and shows stacks. torch's watchdog must come last.
    seconds = ceil(60 * config.run.hang_timeout_minutes) + 30
    shortest, longest = _HCCL_CONNECT_RANGE_S
    to_connect = min(max(seconds, shortest), longest)
    defaults = {"HCCL_CONNECT_TIMEOUT": str(to_connect), "HCCL_EXEC_TIMEOUT": str(seconds)}
    # Roles in different layouts are several processes on one NPU, and its default ports serve only one.
    if config.rl.use_integrated_worker and layouts_may_differ(config):
        defaults |= {"HCCL_NPU_SOCKET_PORT_RANGE": "auto", "HCCL_HOST_SOCKET_PORT_RANGE": "auto"}
    return defaults


def _keep_segments_fixed() -> None:
    """vllm-ascend cannot sleep with expandable segments. torch-npu refuses to see both of these set."""
    for name in os.environ.keys() & {"PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}:
        os.environ[name] = re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", os.environ[name])
