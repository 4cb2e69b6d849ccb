"""What Megatron needs of any device that is not CUDA. These change torch for the whole process."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def keep_device_blocks_working() -> None:
    """Call it before torch's factories are wrapped.

    `with torch.device(...)` notes the factories at its first use, and never meets a wrapper among its calls.
    If it ignores `torch.tensor`, transformers loads models whose rotary frequencies are not initialised.
    """
    with torch.device("cpu"):
        torch.empty(0)


def stand_in_for_cuda(get_rng_state: Callable[[], Tensor], set_rng_state: Callable[[Tensor], None]) -> None:
    from megatron.core import optimizer, utils
    from megatron.core.optimizer import clip_grads
    from megatron.core.tensor_parallel import random as megatron_random
    from megatron.core.transformer.moe import moe_utils

    # It takes CUDA kernels from Transformer Engine or Apex wherever it can import them.
    optimizer.USING_PYTORCH_OPTIMIZER, moe_utils.te_general_gemm = True, None
    clip_grads.multi_tensor_applier = utils.local_multi_tensor_applier
    clip_grads.l2_norm_impl = utils.local_multi_tensor_l2_norm

    # Dropout and recompute save and restore the CUDA generator, through names bound at import.
    megatron_random._get_cuda_rng_state = lambda *args, **kwargs: get_rng_state()
    megatron_random._set_cuda_rng_state = lambda state, *args, **kwargs: set_rng_state(state)

    # Its optimizers tell dtypes apart by comparing Tensor.type() with "torch.cuda.*Tensor".
    stock_type = Tensor.type

    def type_as_cuda(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = stock_type(tensor, *args, **kwargs)
        return re.sub(r"^torch\.(\w+\.)?", "torch.cuda.", result) if isinstance(result, str) else result

    Tensor.type = type_as_cuda  # type: ignore[assignment, method-assign]
