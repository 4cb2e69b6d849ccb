"""What vLLM 0.35 and vllm-ascend 0.35 need on each device."""

import json
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from mindspeed_rl_port.config.generation import GenerateConfig
from mindspeed_rl_port.errors import UserError

VLLM_PACKAGES = {"cpu": ("vllm",), "cuda": ("vllm",), "npu": ("vllm", "vllm_ascend")}
RECORDED_MAP = "expert_map.json"


def vllm_environment(kind: str) -> dict[str, str]:
    """To be set before the device is first used, which is when its allocator reads its options."""
    if kind == "cuda":  # Ray shows each rank its own GPU as number 0, which symmetric memory refuses
        return {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
    if kind == "npu":  # the memory pool behind sleep asserts that segments are not expandable
        options = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "").split(",")
        kept = [option for option in options if option and "expandable_segments" not in option]
        return {"PYTORCH_NPU_ALLOC_CONF": ",".join([*kept, "expandable_segments:False"])}
    return {}


def keeping_streams(kind: str) -> AbstractContextManager[Any]:
    """vLLM's CPU worker replaces our stand-ins for CUDA streams with ones that fail Megatron's experts."""
    if kind != "cpu":
        return nullcontext()
    return patch.multiple(torch.cuda, Stream=torch.cuda.Stream, current_stream=torch.cuda.current_stream)


def vllm_options(kind: str, settings: GenerateConfig) -> dict[str, Any]:
    """The device's own arguments to `LLM`. Raises a UserError for keys that it cannot honour."""
    if settings.balances_experts and kind != "npu":
        raise UserError(
            "generate_config.expert_map_path and eplb_token_collects are vllm-ascend's, and this run is on "
            f"{kind}. Remove them."
        )
    if kind == "cpu":
        return {}
    if kind == "cuda":  # vLLM's own all-reduce must see its peers' GPUs, and Ray hides them
        return {"enable_sleep_mode": True, "disable_custom_all_reduce": True}
    ascend: dict[str, Any] = {"weight_nz_mode": 0}  # weights in the NZ format can neither wake nor reload
    options = {
        "enable_sleep_mode": True,
        "additional_config": ascend,
        "enable_eplb": settings.balances_experts,
    }
    if settings.expert_map_path:
        path = Path(settings.expert_map_path).expanduser().absolute()
        ascend["eplb_config"] = {"mode": "static", "expert_placement_path": str(path)}
        options["eplb_config"] = {"num_redundant_experts": _spare_experts(path, settings.ranks_per_engine)}
    elif settings.eplb_token_collects:
        path = Path(settings.eplb_token_save_path).expanduser().absolute() / RECORDED_MAP
        ascend["eplb_config"] = {"mode": "dynamic", "expert_placement_path": str(path)}
    return options


def _spare_experts(path: Path, ranks: int) -> int:
    place = f"generate_config.expert_map_path={path}"
    fix = f"Run once with generate_config.eplb_token_collects=true, which writes {RECORDED_MAP}."
    try:
        placement = json.loads(path.read_bytes())
        made_for, spare = placement["ep_size"], int(placement["target"]["num_redundant_experts"])
    except OSError as error:
        raise UserError(f"{place} cannot be read: {error.strerror}. {fix}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{place} is not an expert placement of vllm-ascend 0.35. {fix}") from error
    if made_for != ranks:
        raise UserError(
            f"{place} places experts on {made_for} ranks, but infer_tensor_parallel_size x "
            f"infer_expert_parallel_size is {ranks}. {fix}"
        )
    return spare
