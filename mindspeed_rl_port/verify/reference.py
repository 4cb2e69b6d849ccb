"""The independent side: transformers, one sequence at a time, with no code of the engine's."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM

from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.config.schema.role import LoraConfig, RoleConfig
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.families.lora import adapter_shapes, repeated_factors
from mindspeed_rl_port.models.architecture import published_tensors
from mindspeed_rl_port.packing.routes import ROUTES
from mindspeed_rl_port.packing.sample import Floats, Ints, Sample
from mindspeed_rl_port.verify.errors import whole_norm
from mindspeed_rl_port.verify.forced_routes import ForcedRoutes
from mindspeed_rl_port.verify.plain_adapters import WithAdapters
from mindspeed_rl_port.weights.locations import SMALL_FILES, locate
from mindspeed_rl_port.weights.source import WeightSource

SMALL_MODEL = 20_000_000  # weights. Up to here, fp64 costs no time or memory worth saving


def computes_in_fp64(source: WeightSource) -> bool:
    """In fp32, transformers' own rounding can pass the tolerance, and would be counted as ours.

    It does where a small tensor's gradient nearly cancels, and where a delta net's gated norm magnifies it.
    """
    is_small = sum(map(math.prod, source.shapes.values())) <= SMALL_MODEL
    return is_small or "delta" in shape_of(source.config.to_dict()).kinds


class _Bf16Products(TorchFunctionMode):
    """Multiplies exactly, sums in fp32 and rounds once, as bf16 hardware does. On most CPUs torch crawls."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        products = (
            nn.functional.linear,
            torch.matmul,
            Tensor.matmul,
            nn.functional.scaled_dot_product_attention,
        )
        if function not in products or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs)
        wide = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs))
        return function(*wide[0], **wide[1]).bfloat16()


class _NeverFp32(TorchFunctionMode):
    """transformers casts to fp32 inside its norms and its delta rule, even from fp64."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def wide(argument: Any) -> Any:
            return torch.float64 if argument is torch.float32 else argument

        function = Tensor.double if function is Tensor.float else function
        return function(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})


class Reference:
    """Its weights, gradients and optimizer are in fp32. A pass may compute in bf16 or in fp64."""

    def __init__(self, source: WeightSource, role: RoleConfig, temperature: float) -> None:
        adam = role.optimizer
        self._clip_grad, self._temperature = adam.clip_grad, temperature
        self._adapters: dict[str, Tensor] = {}
        self._factors: dict[str, Tensor] = {}  # the same, with a shared A under each module's name
        self._scale, config = role.lora.scale, copy.deepcopy(source.config)
        self._shape = shape_of(config.to_dict())
        self.in_fp64 = computes_in_fp64(source)
        # transformers cannot load these.
        quantised = source.fields.get("quantization_config")
        if quantised or source.checkpoint or source.per_rank or source.drawn or source.loaded:
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            read = source.reader()
            self.load({name: read(name, (slice(None),)) for name in source.shapes})
        else:
            folder = locate(source.location, SMALL_FILES)
            # By default it would fetch kernels from the hub, and be plain torch no longer.
            self.model = AutoModelForCausalLM.from_pretrained(
                folder, config=config, dtype=torch.float32, use_kernels=False
            )
        self.model.eval()
        self.model.set_experts_implementation("eager")  # through F.linear, which _Bf16Products sees
        if role.has_adapters:
            self._adapters = self._add_adapters(source, role.lora)
        self._trained = list(self._adapters.values() or self.model.parameters())
        # Both sides start from the same numbers, or the rounding of fp32 weights would blunt the yardstick.
        weights = (*self._rounded_weights().values(), *self._adapters.values())
        for weight in weights if role.bf16 else ():
            weight.detach().copy_(weight.detach().bfloat16())
        # Like Megatron, decay no norm and no bias.
        spared = {p for name, p in self.model.named_parameters() if p.ndim == 1 or name.endswith("bias")}
        groups = [
            {"params": [p for p in self._trained if p not in spared], "weight_decay": adam.weight_decay},
            {"params": [p for p in self._trained if p in spared], "weight_decay": 0.0},
        ]
        betas = adam.adam_beta1, adam.adam_beta2
        self._optimizer = torch.optim.AdamW(groups, adam.lr, betas, adam.adam_eps)

    def _rounded_weights(self) -> dict[str, nn.Parameter]:
        """Those that a bf16 run holds in bf16."""
        fp32 = self._shape.always_fp32
        return {name: weight for name, weight in self.model.named_parameters() if not name.endswith(fp32)}

    def _add_adapters(self, source: WeightSource, lora: LoraConfig) -> dict[str, Tensor]:
        assert source.adapter
        self.model.requires_grad_(False)
        shape, read = self._shape, source.adapter()
        names = adapter_shapes(shape, lora.lora_target_modules, lora.lora_r)
        repeats = repeated_factors(shape, lora.lora_target_modules)
        own = {name: read(name, (slice(None),)).float().clone() for name in names if name not in repeats}
        self._factors = {name: own[repeats.get(name, name)].requires_grad_() for name in names}
        return own

    def distributions(self, sample: Sample, bf16: bool = False) -> Tensor:
        """Log-probs [scored token, vocabulary]. Each turn runs alone."""
        ids, turns = np.concatenate([sample.prompt, sample.response]), []
        for context, sampled in _turns(sample):
            with self._routed(sample.inputs.get(ROUTES), context + sampled):
                turns.append(self._of_turn(ids[context].tolist(), ids[sampled].tolist(), bf16))
        return torch.cat(turns)

    def _routed(self, routes: Ints | None, places: list[int]) -> AbstractContextManager[Any]:
        """The last token's output is never read, so any route will do for it."""
        if routes is None:
            return nullcontext()
        return ForcedRoutes(routes[[*places[:-1], 0]], self._shape.experts)

    def _of_turn(self, context: list[int], sampled: list[int], bf16: bool) -> Tensor:
        ids = torch.tensor([context + sampled], dtype=torch.long)
        cast = {name: weight.bfloat16() for name, weight in self._rounded_weights().items() if bf16}
        if in_fp64 := self.in_fp64 and not bf16:
            cast = {name: weight.double() for name, weight in self.model.named_parameters()}
        options = {"use_cache": False, "logits_to_keep": len(sampled) + 1}
        weights = self._published(cast or self.model.state_dict()) if self._factors else {}
        with _NeverFp32() if in_fp64 else _Bf16Products(), WithAdapters(weights, self._factors, self._scale):
            logits: Tensor = functional_call(self.model, cast, (ids,), options).logits[0, :-1]
        # In fp32, this sum over a real vocabulary puts a trained model's gradients off by several times 1e-4.
        return (logits.double() / self._temperature).log_softmax(-1)

    @torch.no_grad()
    def log_probs(self, samples: Sequence[Sample], bf16: bool = False) -> list[Floats]:
        return [_of_response(self.distributions(sample, bf16), sample).float().numpy() for sample in samples]

    def backward(self, samples: Sequence[Sample], rl: RLConfig, bf16: bool = False) -> float:
        """GRPO's token-mean loss, with its KL and entropy terms."""
        for parameter in self._trained:
            parameter.grad = torch.zeros_like(parameter)  # an expert that sees no token still takes a step
        total, tokens = 0.0, sum(sample.num_scored for sample in samples)
        for sample in samples:
            distributions = self.distributions(sample, bf16)
            log_prob = _of_response(distributions, sample)
            old, ref, advantage = (
                torch.tensor(sample.targets[name]) for name in ("old_log_prob", "ref_log_prob", "advantage")
            )
            ratio = (log_prob - old).exp()
            clipped = ratio.clamp(1 - rl.clip_ratio, 1 + rl.clip_ratio)
            gain = torch.minimum(ratio * advantage, clipped * advantage)
            kl = (ref - log_prob).exp() - (ref - log_prob) - 1
            entropy = -(distributions.exp() * distributions).sum(-1)
            loss = (rl.init_kl_coef * kl - gain - rl.entropy_coeff * entropy).sum() / tokens
            loss.backward()  # type: ignore[no-untyped-call]
            total += loss.item()
        return total

    def step(self) -> float:
        """Clips, updates, and returns the norm before clipping."""
        grads = [p.grad for p in self._trained if p.grad is not None]
        norm = whole_norm(grads)
        for grad in grads:
            grad.mul_(min(1.0, self._clip_grad / (norm + 1e-6)))
        self._optimizer.step()
        return norm

    def gradients(self) -> dict[str, Tensor]:
        trained = self._adapters or dict(self.model.named_parameters())
        return self._published({name: p.grad for name, p in trained.items() if p.grad is not None})

    def _published(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict(published_tensors(tensors, self.model.config.model_type))

    def weights(self) -> dict[str, Tensor]:
        """Views of the live weights. With LoRA, of the adapters."""
        adapters = {name: factor.detach() for name, factor in self._adapters.items()}
        return adapters or self._published(self.model.state_dict())

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        own = self.weights()
        for name, tensor in tensors.items():
            own[name].copy_(tensor)


def _turns(sample: Sample) -> list[tuple[list[int], list[int]]]:
    """Each stretch of scored tokens, after its context, as places among the prompt and the response."""
    forks = {fork.start: fork for fork in sample.forks}
    branches: list[list[int]] = [list(range(len(sample.prompt)))]
    turns: list[tuple[list[int], list[int]]] = []
    in_turn = False
    for place in range(len(sample.prompt), sample.length):
        if fork := forks.get(place):
            branches.append(branches[fork.branch][: fork.kept])
        is_scored = sample.scored is None or bool(sample.scored[place - len(sample.prompt)])
        if is_scored:
            if fork or not in_turn:
                turns.append((list(branches[-1]), []))
            turns[-1][1].append(place)
        branches[-1].append(place)
        in_turn = is_scored
    return turns


def _of_response(distributions: Tensor, sample: Sample) -> Tensor:
    ids = sample.response if sample.scored is None else sample.response[sample.scored]
    return distributions[torch.arange(len(ids)), torch.tensor(ids, dtype=torch.long)]
