"""The simulated torch-npu. The simulator has registered the device and its operators by now."""

import torch

npu = torch.get_device_module("npu")
npu_fusion_attention = torch.ops.npu.npu_fusion_attention  # transformers imports it wherever it finds an NPU
