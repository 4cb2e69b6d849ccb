"""transformers' model with fewer, faster calls in each layer, since decoding pays by the call."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig
from transformers.initialization import no_init_weights

from mindspeed_rl_port.config.schema.role import LoraConfig
from mindspeed_rl_port.devices.matmul import fixed_linear, multiplying_dtype
from mindspeed_rl_port.devices.memory import HostCopy
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.models.architecture import published_tensors
from mindspeed_rl_port.rollout.builtin.adapters import Adapters
from mindspeed_rl_port.rollout.builtin.routes import RouteRecorder

# Takes a layer's number, query, key, value and scale, and `window` and `sinks` by name.
Attend = Callable[..., Tensor]
# Takes a delta net's layer number, channels, convolution taps, log decays and strengths.
Recur = Callable[[int, Tensor, Tensor, Tensor, Tensor], Tensor]
_DELTA_INPUTS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_SAME_INPUT = (
    *(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")),
    *(_DELTA_INPUTS, ("in_proj_qkvz", "in_proj_ba")),
)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **others: Any
) -> tuple[Tensor, None]:
    window, sinks = others.get("sliding_window"), others.get("s_aux")
    return attend(module.layer_idx, query, key, value, others["scaling"], window=window, sinks=sinks), None


AttentionInterface.register("group_cache", _attention)


def _delta_net(net: Any, by_key_head: bool, hidden_states: Tensor, *, recur: Recur, **others: Any) -> Tensor:
    """transformers' own would carry a state from one sequence of a pass into the next."""
    if by_key_head:
        parts = net.fix_query_key_value_ordering(
            net.in_proj_qkvz(hidden_states), net.in_proj_ba(hidden_states)
        )
        projected = [torch.cat([part.flatten(2) for part in parts[:3]], dim=2), *parts[3:]]
    else:
        projected = [getattr(net, name)(hidden_states) for name in _DELTA_INPUTS]
    channels, gate, strength, step = (part.flatten(0, 1) for part in projected)
    log_decay = -net.A_log.exp() * nn.functional.softplus(step + net.dt_bias)
    mixed = recur(net.layer_idx, channels, net.conv1d.weight[:, 0], log_decay, strength.sigmoid())
    gated = net.norm(mixed.float()) * nn.functional.silu(gate.float()).view_as(mixed)
    output: Tensor = net.out_proj(gated.to(mixed.dtype).view(*hidden_states.shape[:2], -1))
    return output


class _Projections:
    """Linear layers that read the same input, as one product. The first to be called computes them all."""

    def __init__(
        self, linears: dict[str, nn.Linear], adapters: Adapters, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._sizes = {path: linear.out_features for path, linear in linears.items()}
        self.names = [f"{path}.{kind}" for path in linears for kind, _ in linears[path].named_parameters()]
        self._dtype, self._device = dtype, device
        self._arrived: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._adapters = adapters
        self.tensors: list[Tensor] = []  # on an accelerator. A CPU holds them in a form of its own

    def take(self, name: str, tensor: Tensor) -> None:
        self._arrived[name] = tensor.to(self._device, self._dtype)
        if len(self._arrived) == len(self.names):
            weights, biases = (
                [self._arrived.pop(name) for name in self.names if name.endswith(kind)]
                for kind in (".weight", ".bias")
            )
            weight, bias = torch.cat(weights), torch.cat(biases) if biases else None
            self.tensors = [tensor for tensor in (weight, bias) if tensor is not None and not tensor.is_cpu]
            self._multiply = self._adapters.added_to(fixed_linear(weight, bias), self._sizes)

    def output(self, path: str, rows: Tensor) -> Tensor:
        if len(self._sizes) == 1:
            return self._multiply(rows)
        if path not in self._outputs:
            parts = self._multiply(rows).split_with_sizes([*self._sizes.values()], -1)
            self._outputs = dict(zip(self._sizes, parts, strict=True))
        return self._outputs.pop(path)


class LeanModel:
    """It has no weights until the first `load`. With LoRA, that is the only one."""

    def __init__(
        self, hf: PreTrainedConfig, lora: LoraConfig, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.dtype, self.device = multiplying_dtype(dtype, device), device  # of its activations
        # A CPU's bf16 products copy a slice of the cache before they read it.
        self.cache_dtype = torch.float32 if device.type == "cpu" else self.dtype
        self.shape = shape_of(hf.to_dict())
        with no_init_weights(), device:
            self._model = AutoModelForCausalLM.from_config(
                copy.deepcopy(hf),
                dtype=self.dtype,
                attn_implementation="group_cache",
                experts_implementation="eager",
            )
        self._model.tie_weights()
        self._model.eval()
        self.logits: Callable[[Tensor], Tensor] = self._model.lm_head
        self.recorder: RouteRecorder | None = None
        self._takers: dict[str, Callable[[Tensor], object]] = {}
        self._adapters = Adapters(self.shape, lora, dtype, device)
        self._projections: list[_Projections] = []
        self._base_copy, self._adapter_copy = HostCopy(device, is_frozen=True), HostCopy(device)
        for path, module in self._model.named_modules():
            if path.endswith(".experts"):
                self._adapters.add_to_experts(path, module)
            elif path.endswith(".linear_attn") and self.shape.delta:
                module.forward = partial(_delta_net, module, self.shape.delta.by_key_head)
        for name, weight in self._model.named_parameters():
            if name.endswith(self.shape.always_fp32):
                weight.data = weight.data.float()
        for linears in list(_linears_by_input(self._model)):
            # An accelerator reads a tied head from the embedding as it is.
            if "lm_head" in linears and hf.tie_word_embeddings and device.type != "cpu":
                continue
            self._projections.append(projections := _Projections(linears, self._adapters, dtype, device))
            self._takers |= {name: partial(projections.take, name) for name in projections.names}
            for path, linear in linears.items():
                linear.weight = linear.bias = None  # type: ignore[assignment]
                linear.forward = partial(projections.output, path)  # type: ignore[method-assign]
        for norm in (module for module in self._model.modules() if hasattr(module, "variance_epsilon")):
            weight, eps = norm.weight, norm.variance_epsilon
            norm.forward = partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps)

    def record_routes(self) -> None:
        self.recorder = RouteRecorder(self._model, self.shape.experts)

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        own = published_tensors(self._model.state_dict(), self.shape.model_type)
        takers = {name: tensor.copy_ for name, tensor in own if tensor.numel()} | self._takers
        tied = takers.pop("lm_head.weight") if self._model.config.tie_word_embeddings else None
        for name, tensor in tensors:
            takers.pop(name)(tensor)
            if tied and name == "model.embed_tokens.weight":
                tied(tensor)
        assert not takers, f"the weight stream left out {list(takers)}"

    def load_adapters(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._base_copy.move_to_device(self._base())
        self._adapter_copy.move_to_device(self._adapters.tensors)
        factors = dict(self._adapters.factors)
        for name, tensor in tensors:
            factors.pop(name).copy_(tensor)
        assert not factors, f"the adapter stream left out {list(factors)}"

    def leave_device(self) -> None:
        """Until `load_adapters`. On a CPU, moving the base would free nothing."""
        if self.device.type != "cpu":
            self._base_copy.move_to_host(self._base())
            self._adapter_copy.move_to_host(self._adapters.tensors, keep_values=False)

    def _base(self) -> list[Tensor]:
        return [*self._model.parameters(), *(t for each in self._projections for t in each.tensors)]

    def hidden(self, ids: Tensor, positions: Tensor, attend: Attend, recur: Recur) -> Tensor:
        hidden: Tensor = self._model.model(
            input_ids=ids, position_ids=positions, use_cache=False, attend=attend, recur=recur
        ).last_hidden_state
        return hidden


def _linears_by_input(model: nn.Module) -> Iterator[dict[str, nn.Linear]]:
    for parent, module in model.named_modules():
        left = {n: m for n, m in module.named_children() if isinstance(m, nn.Linear) and m.weight.numel()}
        for names in (*_SAME_INPUT, *((name,) for name in list(left))):
            if left.keys() >= set(names):
                yield {f"{parent}.{name}".lstrip("."): left.pop(name) for name in names}
