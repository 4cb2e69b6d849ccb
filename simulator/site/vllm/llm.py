"""The model with its weights, and `LLM`."""

import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import vllm_ascend
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from vllm.engine import LLMEngine
from vllm.model_executor.model_loader import load_formats
from vllm.weights import ALONE, Weights

engines: list["Core"] = []


class Router:
    """vLLM's hook on a layer's choice of experts."""

    def __init__(self, experts: nn.Module) -> None:
        self._capture: Callable[[Tensor], None] | None = None
        experts.register_forward_pre_hook(self._route)

    def set_capture_fn(self, capture_fn: Callable[[Tensor], None]) -> None:
        self._capture = capture_fn

    def _route(self, experts: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self.last = arguments[1]
        if self._capture:
            ids = arguments[1].int()
            self._capture(ids.to("npu") if vllm_ascend.is_active() else ids)


class Core:
    """One rank's model and scheduler, under either executor."""

    def __init__(
        self, model: str, options: dict[str, Any], tp: dist.ProcessGroup, engine: dist.ProcessGroup
    ) -> None:
        assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
        assert options["logprobs_mode"] == "raw_logprobs"
        assert options["load_format"] in load_formats
        self.options, self._tp, self._engine = options, tp, engine
        self._reloads_directly = os.environ.get("VLLM_RELOAD_MODE") == "direct"  # read only now

        fields = json.loads(Path(model, "config.json").read_bytes())
        assert fields["architectures"]
        config = AutoConfig.from_pretrained(model)
        self._model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        ).eval()
        self._tensors = _checkpoint_tensors(self._model)
        if fields["model_type"] == "deepseek_v3":
            _read_deepseek_config(fields, self._model, self._tensors)
        experts = {
            number: layer.mlp.experts
            for number, layer in enumerate(self._model.model.layers)
            if hasattr(layer.mlp, "experts")
        }
        self._model.moe_layers = [
            SimpleNamespace(number=n, router=Router(layer)) for n, layer in experts.items()
        ]
        if options["enable_return_routed_experts"]:
            assert experts and options["enable_prefix_caching"], "the AuxOutput connector needs both"
            assert tp is ALONE or tp.size() == 1, "auxiliary output worker output is missing"

        placement = {number: list(range(len(layer.down_proj))) for number, layer in experts.items()}
        self._first_move = math.inf
        if vllm_ascend.is_active():
            placement = vllm_ascend.initial_placement(options, placement)
            vllm_ascend.check_engine(options, config, placement)
            self._first_move = vllm_ascend.steps_until_first_move(options)
        else:
            assert "additional_config" not in options and not options.get("enable_eplb"), "Ascend's options"
        self.weights = Weights(
            {name: tensor.shape for name, tensor in self._tensors.items()},
            getattr(torch, options["dtype"]),
            placement,
            self._tp,
            self._engine if options["enable_expert_parallel"] else None,
        )
        self.llm_engine = LLMEngine(self._model, options, (self._tp, self._engine), self._prepare_step)
        self.asleep: set[str] = set()
        self.resets_succeed, self._has_new_weights, self.reloads = True, False, 0
        self._updates: dict[str, Tensor] | None = None
        self.has_graphs = bool(os.environ.get("MSRL_SIMULATE")) and not options["enforce_eager"]
        self.rebound: list[str] = []  # parameters to which each reload gives new memory
        engines.append(self)

    def reload(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        assert "weights" not in self.asleep
        self._has_new_weights = True
        self.reloads += 1
        for name in self.rebound:
            weight = self._model.get_parameter(name)
            weight.data = weight.data.clone()
        if not self.has_graphs:  # a graph goes on reading values that no reload writes
            self._tensors |= {name: self._model.get_parameter(name).data for name in self.rebound}
        if self._model.config.model_type == "gpt_oss":
            tensors = ((self._without_wrapper(name), tensor) for name, tensor in tensors)
        if self._reloads_directly:
            self.weights.reload_directly(tensors)
            return
        # Ascend counts a buffer that nothing loads, wherever a rank has several of the spread experts.
        stalls = vllm_ascend.is_active() and any(
            1 < len(self.weights.own_slots(layer)) < len(row) for layer, row in self.weights.initial.items()
        )
        self.weights.reload_layerwise(tensors, layers_complete=not stalls)

    def get_model(self) -> nn.Module:
        return self._model

    def _without_wrapper(self, name: str) -> str:
        """gpt-oss's loader looks a parameter up by its full name, which LoRA's wrapper is a part of."""
        targets, fused = set(self.options.get("lora_target_modules", ())), {"q_proj", "k_proj", "v_proj"}
        wrapped = targets | (fused if targets & fused else set())
        assert (".base_layer." in name) == bool(wrapped & set(name.split("."))), name
        return name.replace(".base_layer.", ".")

    def _prepare_step(self, updates: dict[str, Tensor] | None) -> None:
        """An adapter is added in fp32, which rounds as little of it away as a product beside the layer."""
        assert not self.asleep
        if self._has_new_weights or updates is not self._updates:
            for name, tensor in self.weights.whole().items():
                self._tensors[name].copy_(tensor).add_((updates or {}).get(name, 0))
        self._has_new_weights, self._updates = False, updates

    def _balance(self) -> None:
        """The real engine does this between steps. No result differs until the next reload."""
        if self.llm_engine.steps >= self._first_move:
            self._first_move = math.inf
            self.weights.move_experts(
                {layer: row[1:] + row[:1] for layer, row in self.weights.routing.items()}
            )


class LLM(Core):
    """As vLLM's external launcher runs it: one in each of the caller's processes."""

    def __init__(self, model: str, **options: Any) -> None:
        tp, dp = options["tensor_parallel_size"], options["data_parallel_size"]
        assert options["distributed_executor_backend"] == "external_launcher" and dist.is_initialized()
        assert os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0"
        assert int(os.environ["RANK"]) // tp < dp
        groups = [dist.new_subgroups(size, backend="gloo")[0] for size in (tp, tp * dp)]
        super().__init__(model, options, *groups)

    def sleep(self, level: int) -> None:
        assert level in (1, 2) and not self.asleep and not self.llm_engine.unfinished
        assert self.options["enable_sleep_mode"] or not os.environ.get("MSRL_SIMULATE")
        self._balance()
        self.asleep = {"weights", "kv_cache"}
        if level == 2:
            self.weights.destroy()
            self._has_new_weights = True

    def wake_up(self, tags: list[str]) -> None:
        assert set(tags) <= self.asleep
        self.asleep -= set(tags)

    def reset_prefix_cache(self) -> bool:
        if succeeds := self.resets_succeed and not self.llm_engine.unfinished:
            self.llm_engine.prefixes.clear()
        return succeeds

    def apply_model(self, func: Callable[[nn.Module], Any]) -> list[Any]:
        return [func(self._model)]

    def collective_rpc(self, method: str, kwargs: dict[str, Any]) -> None:
        assert method == "reload_weights"
        self.reload(kwargs["weights_iterator"])


def _checkpoint_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Views of the model's tensors under the names of a checkpoint, which holds each expert apart."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        prefix, _, kind = name.rpartition(".experts.")
        if not prefix:
            tensors[name] = tensor
            continue
        parts = ["gate_proj.weight", "up_proj.weight"] if kind == "gate_up_proj" else [f"{kind}.weight"]
        if (
            model.config.model_type == "gpt_oss"
        ):  # its loader takes a slice of the stack, so [inputs, outputs]
            parts = [kind.replace("_bias", ".bias") if kind.endswith("_bias") else f"{kind}.weight"]
        for number, expert in enumerate(tensor):
            names = (f"{prefix}.experts.{number}.{part}" for part in parts)
            tensors.update(zip(names, expert.chunk(len(parts)), strict=True))
    return {name: tensor for name, tensor in tensors.items() if tensor.numel()}


def _read_deepseek_config(fields: dict[str, Any], model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """transformers assumes V3's routing. vLLM assumes V2's: no selection bias, and softmax scores."""
    if fields.get("topk_method") != "noaux_tc":
        for name in [name for name in tensors if name.endswith("e_score_correction_bias")]:
            del tensors[name]

    def by_softmax(gate: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        raise AssertionError("without scoring_func=sigmoid, vLLM would route by softmax")

    if fields.get("scoring_func") != "sigmoid":
        for name, module in model.named_modules():
            if name.endswith(".mlp.gate"):
                module.register_forward_pre_hook(by_softmax)
