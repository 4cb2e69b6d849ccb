"""The variables that drivers, allocators and collective libraries read once, as they start.

Importing Megatron can start the driver. So this imports no torch, and runs before anything else does.
"""

import os
from importlib.util import find_spec

from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.config.schema import Config


def prepare_environment(config: Config, kind: str) -> None:
    """For the process of a rank on a device of this kind. What the user has set stays."""
    os.environ.update(runtime_environment(config)[0])
    if kind == "auto":  # telling would take torch, and NVIDIA's variables do nothing on a CPU
        kind = "npu" if find_spec("torch_npu") else "cuda"
    if kind == "cuda":
        # Transformer Engine would round fp32 products to TF32, those of the expert routers among them.
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
        # Megatron overlaps TP traffic only if kernels start in order.
        if any(role.tensor_model_parallel_size > 1 for role in config.roles.values()):
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
