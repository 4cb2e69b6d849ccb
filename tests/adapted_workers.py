"""CPU ranks that compute through the CUDA or the Ascend adapter."""

import warnings
from dataclasses import replace

import torch
from megatron.core import optimizer
from megatron.core.transformer.moe import moe_utils

from mindspeed_rl_port.devices import cuda, npu
from mindspeed_rl_port.engine import worker
from simulator.vendors import ascend, flash, transformer_engine
from tests.tiny import Probe


class _Adapted(Probe):
    def __init__(self, config, *args):
        warnings.simplefilter("ignore")
        on_cpu, adapter = worker.activate, self.install(config.actor)
        worker.activate = lambda *args: replace(on_cpu(*args), **adapter)
        super().__init__(config, *args)
        flash.CALLS.clear()  # those of the start-up checks

    def vendor_calls(self):
        return set(flash.CALLS)


class CudaWorker(_Adapted):
    def install(self, role):
        self.library = torch.library.Library("aten", "IMPL")
        flash.install(self.library)
        if role.transformer_impl == "transformer_engine":
            transformer_engine.install()
        return {"kernel": cuda.FlashKernel(), "fused": cuda.fused}


class SharpCudaWorker(CudaWorker):
    """Sends fp32 down the flash path too, so that it is held to 1e-4 and not to bf16's tolerance."""

    def install(self, role):
        flash.DTYPES.add(torch.float32)
        cuda.FLASH_DTYPES += (torch.float32,)
        return super().install(role)


class AscendWorker(_Adapted):
    def install(self, role):
        self.library = torch.library.Library("npu", "FRAGMENT")
        ascend.install(self.library)
        npu.MOST_BLOCKS = 3  # so that tiny batches are split too
        return {"kernel": npu.kernel(), "fused": npu.fused}


class CpuBesideCudaLibraries(_Adapted):
    """As if Megatron had found Transformer Engine's kernels, which take no CPU tensor."""

    def install(self, role):
        def refuse(*args, **kwargs):
            raise RuntimeError("expected a CUDA tensor")

        optimizer.USING_PYTORCH_OPTIMIZER = False
        optimizer.Adam = moe_utils.te_general_gemm = refuse
        for name in ("multi_tensor_applier", "l2_norm_impl", "multi_tensor_scale_impl"):
            setattr(optimizer.clip_grads, name, refuse)
        return {}
