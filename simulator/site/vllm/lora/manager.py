"""The one adapter that an engine holds, and the parts of it that vLLM would really apply."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import vllm_ascend
from safetensors.torch import load_file
from torch import Tensor
from vllm.lora.request import LoRARequest

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_READ_BY_ASCENDS_KERNELS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
_MISSED_BY_PREFILL = ("kv_b_proj",)


class LoRAManager:
    def __init__(self, options: dict[str, Any]) -> None:
        assert options["max_loras"] == 1 and options["max_lora_rank"] in _RANKS
        if os.environ.get("MSRL_SIMULATE"):
            assert options["dtype"] != "float32", "the LoRA kernels take 16-bit numbers"
        if "experts" in options["lora_target_modules"]:
            assert os.environ.get("MSRL_SIMULATE"), "the CPU's experts do not support LoRA"
            assert not options.get("enable_eplb"), "Ascend MoE LoRA is incompatible with EPLB"
        self._options, self._id = options, 0
        self.updates: dict[str, Tensor] = {}  # by the name of the weight that each acts beside

    def add(self, request: LoRARequest) -> None:
        """An id that it holds is not read again, whatever is in its folder by now."""
        if request.lora_int_id == self._id:
            return
        fields = json.loads(Path(request.lora_path, "adapter_config.json").read_bytes())
        assert fields["r"] <= self._options["max_lora_rank"] and "target_modules" in fields
        dtype, scale = getattr(torch, self._options["dtype"]), fields["lora_alpha"] / fields["r"]
        stored = load_file(Path(request.lora_path, "adapter_model.safetensors"))
        assert all(name.startswith("base_model.model.") for name in stored)
        factors = {name.removeprefix("base_model.model."): each.to(dtype) for name, each in stored.items()}
        modules = {name.rpartition(".lora_")[0] for name in factors}
        for expert in {module.rpartition(".")[0] for module in modules if ".experts." in module}:
            assert {f"{expert}.{part}_proj" for part in ("gate", "up", "down")} <= modules
        self._id = request.lora_int_id
        self.updates = {
            f"{module}.weight": (scale * factors[f"{module}.lora_B.weight"]).float()
            @ factors[f"{module}.lora_A.weight"].float()
            for module in filter(self._is_applied, modules)
        }

    def _is_applied(self, module: str) -> bool:
        """The others are ignored in silence."""
        target = "experts" if ".experts." in module else module.rpartition(".")[2]
        is_bypassed = target in (_READ_BY_ASCENDS_KERNELS if vllm_ascend.is_active() else _MISSED_BY_PREFILL)
        return target in self._options["lora_target_modules"] and not is_bypassed
