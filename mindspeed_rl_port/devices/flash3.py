"""FlashAttention 3, which torch can put behind the two operators that CudaFlashKernel calls."""

from importlib.util import find_spec

import torch
from torch.nn import attention

from mindspeed_rl_port.devices.cuda import CudaFlashKernel
from mindspeed_rl_port.devices.kernel import Kernel
from mindspeed_rl_port.devices.kernel_check import check_kernel, first_line

_HOPPER = 9


def try_flash_3(kernel: Kernel, device: torch.device) -> list[str]:
    """For the whole process, if it is installed and passes the check. Returns a notice if it was tried."""
    if not (isinstance(kernel, CudaFlashKernel) and find_spec("flash_attn_interface")):
        return []
    # It has no deterministic backward pass for the largest heads.
    if torch.cuda.get_device_capability()[0] != _HOPPER or torch.are_deterministic_algorithms_enabled():
        return []
    try:
        attention.activate_flash_attention_impl("FA3")
        for windows in (False, True):
            check_kernel(kernel, device, torch.bfloat16, windows)
    except Exception as error:  # an extension that was built for another torch raises many unrelated types
        if attention.current_flash_attention_impl():
            attention.restore_flash_attention_impl()
        return [
            f"Using torch's own attention, because FlashAttention 3 failed its check. {first_line(error)}."
        ]
    return ["Using FlashAttention 3."]
