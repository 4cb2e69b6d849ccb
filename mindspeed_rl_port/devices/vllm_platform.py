"""What vLLM 0.35 and vllm-ascend 0.35 need on each device."""

import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindspeed_rl_port.compat.replacing import replacing
from mindspeed_rl_port.config.expert_map import read_expert_map
from mindspeed_rl_port.config.hccl import VARIABLE, VLLM_SEQUENCES, hccl_buffer_mib
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.config.schema.generation import GenerateConfig
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.families.shape import Shape

VLLM_PACKAGES = {"cpu": ("vllm",), "cuda": ("vllm",), "npu": ("vllm", "vllm_ascend")}
# vLLM's "dummy" under another name, because vllm-ascend ignores an expert map under that one.
LOAD_FORMAT = "streamed"
# The most responses in a graph, if max_num_seqs is unset.
_GRAPH_ROWS = {"cuda": 512, "npu": VLLM_SEQUENCES}


def register_loader() -> None:
    """In each process that builds the model."""
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    register_model_loader(LOAD_FORMAT)(DummyModelLoader)
    if os.environ.get("VLLM_RELOAD_MODE") != "direct":
        from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS

        # The other mode puts parameters on the meta device, and recovers only what goes through their
        # loaders. Attention sinks are copied without one, and would silently keep their first values.
        SKIP_TENSORS.add("sinks")


def vllm_environment(kind: str, config: Config, shape: Shape) -> dict[str, str]:
    """To be set before the first communicator and the engine are built."""
    if kind == "cpu":
        return {}
    # The default keeps every rank's experts until a layer is whole. On Ascend none is, until the stream ends.
    variables = {"VLLM_RELOAD_MODE": os.environ.get("VLLM_RELOAD_MODE", "direct")}
    # What it compiles for its graphs would be kept for good, under a key that no later start has.
    variables["VLLM_DISABLE_COMPILE_CACHE"] = os.environ.get("VLLM_DISABLE_COMPILE_CACHE", "1")
    if kind == "npu":
        variables[VARIABLE] = str(hccl_buffer_mib(config, shape))
    return variables


def keeping_streams(kind: str) -> AbstractContextManager[Any]:
    """vLLM's CPU worker replaces our stand-ins for CUDA streams with ones that fail Megatron's experts."""
    if kind != "cpu":
        return nullcontext()
    return replacing(torch.cuda, Stream=torch.cuda.Stream, current_stream=torch.cuda.current_stream)


def check_vllm_settings(kind: str, settings: GenerateConfig) -> None:
    """Refuses keys that this device cannot honour, and a map that is missing."""
    keys = ("expert_map_path", "expert_counts_path", "enable_cpu_binding")
    if kind != "npu" and (stated := [key for key in keys if getattr(settings, key)]):
        raise UserError(
            f"generate_config.{stated[0]} is for vllm-ascend, and this run is on {kind}. Remove it."
        )
    if settings.expert_map_path:
        read_expert_map(settings.expert_map_path)


def can_return_routes(kind: str) -> bool:
    """Only vLLM's V2 model runner does, and that needs a Triton for the device."""
    return kind != "cpu" or bool(entry_points(group="triton.backends", name="cpu"))


def vllm_options(kind: str, settings: GenerateConfig, folder: Path) -> dict[str, Any]:
    """The device's own arguments to the engine. Files that they name are written to `folder`."""
    options: dict[str, Any] = {}
    if has_graphs(kind, settings):
        # Left to itself, vLLM captures twice max_num_seqs, and vllm-ascend then needs twice HCCL's buffer.
        most = min(settings.max_num_seqs or _GRAPH_ROWS[kind], max(_GRAPH_ROWS.values()))
        sizes = [size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most] + [most]
        options["compilation_config"] = {
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": sizes,
        }
    if kind != "npu":
        return options
    ascend: dict[str, Any] = {
        "weight_nz_mode": 0,  # weights in the NZ format can neither wake nor reload
        "enable_cpu_binding": settings.enable_cpu_binding,
    }
    if settings.expert_map_path:
        placement, path = read_expert_map(settings.expert_map_path), folder / "expert_map.json"
        path.write_text(json.dumps(placement.for_vllm_ascend()))
        ascend["eplb_config"] = {"mode": "static", "expert_placement_path": str(path)}
        options["enable_eplb"] = True
        options["eplb_config"] = {"num_redundant_experts": placement.slots - placement.experts}
    return options | {"additional_config": ascend}


def has_graphs(kind: str, settings: GenerateConfig) -> bool:
    return kind != "cpu" and not settings.enforce_eager


def check_addresses(model: torch.nn.Module) -> None:
    """Call it once the graphs are captured, and after each reload. A graph reads where the weights were."""
    now = {name: weight.data_ptr() for name, weight in model.named_parameters() if weight.numel()}
    captured = vars(model).setdefault("_captured_addresses", now)
    if moved := [name for name, address in captured.items() if now.get(name) != address]:
        raise RunError(
            f"A weight sync moved {len(moved)} of vLLM's tensors, such as {moved[0]}, so its device graphs "
            "would go on reading the old ones. Set generate_config.enforce_eager=true, and resume."
        )


def refuse_spread_cpu_experts(model: torch.nn.Module) -> None:
    """vLLM's CPU kernels take no map of a rank's experts, and read past the end of those that it has."""
    if any(hasattr(getattr(module, "quant_method", None), "moe_kernel") for module in model.modules()):
        raise UserError(
            "On a CPU, vLLM cannot spread experts over ranks. In generate_config, set "
            "infer_expert_parallel_size=1 and enable_expert_parallel=false, or backend=builtin."
        )


def forget_cpu_expert_kernels(model: torch.nn.Module) -> None:
    """vLLM's CPU back end packs experts only as it builds their kernel, yet reads reloaded ones as packed."""
    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if hasattr(method, "moe_kernel"):
            method.moe_kernel = None


def watch_routers(llm: Any, record: Callable[[int, Tensor], None]) -> None:
    """From now on, `record` gets the number of each expert layer that runs, and its tokens' experts."""

    def attach(model: Any) -> None:
        for number, layer in enumerate(model.moe_layers):
            layer.router.set_capture_fn(partial(record, number))

    llm.apply_model(attach)
