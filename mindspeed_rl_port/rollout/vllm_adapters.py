"""LoRA on vLLM, which applies adapters unmerged and reads them only from a PEFT folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig

from mindspeed_rl_port.config.rules.vllm_lora import VLLM_RANKS, adapted_modules, is_routed_expert
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.families import shape_of


def on_host(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Copies, under the names that PEFT's file has. A stream's tensors may be views of one buffer."""
    return {f"base_model.model.{name}": each.to("cpu", copy=True).contiguous() for name, each in tensors}


def save_adapters(tensors: dict[str, Tensor], folder: str) -> None:
    save_file(tensors, Path(folder, "adapter_model.safetensors"))


class Adapters:
    """The actor's adapters, as one engine knows them."""

    def __init__(self, hf: PreTrainedConfig, config: Config, parent: str) -> None:
        lora, modules = config.actor.lora, adapted_modules(config, shape_of(hf.to_dict()))
        targets = sorted({"experts" if is_routed_expert(name) else name.split(".")[-1] for name in modules})
        self.options = {
            "enable_lora": True,
            "max_loras": 1,
            "max_lora_rank": min(rank for rank in VLLM_RANKS if rank >= lora.lora_r),
            "lora_target_modules": targets,  # or vLLM gives every layer room for an adapter, experts included
        }
        self.folder = str(Path(parent, "adapter"))
        self.request: Any = None  # of the newest version
        Path(self.folder).mkdir()
        fields = {"r": lora.lora_r, "lora_alpha": lora.lora_alpha, "target_modules": targets}
        Path(self.folder, "adapter_config.json").write_text(json.dumps(fields))

    def renew(self) -> Any:
        """Call it when the folder has new tensors. vLLM never reads again an id that it knows."""
        from vllm.lora.request import LoRARequest

        number = self.request.lora_int_id + 1 if self.request else 1
        self.request = LoRARequest(f"actor-{number}", number, self.folder)
        return self.request
