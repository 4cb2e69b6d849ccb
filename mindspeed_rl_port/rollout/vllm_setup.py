"""What both vLLM back ends tell vLLM: its variables, its model, its options and each request."""

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig

from mindspeed_rl_port.child import guarded_folder
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices import vllm_platform
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.families import family_of, shape_of
from mindspeed_rl_port.families.lora import adapted_linears, linears
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.packing.routes import as_routes
from mindspeed_rl_port.packing.sample import Ints
from mindspeed_rl_port.rollout.backend import Assignment, Progress
from mindspeed_rl_port.rollout.stops import Stops

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, and far from every small number


def common_environment(config: Config, hf: PreTrainedConfig, kind: str) -> dict[str, str]:
    defaults = {
        "VLLM_HOST_IP": "127.0.0.1",  # or it asks the network for a route. Ray's ranks have their node's
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        **vllm_platform.vllm_environment(kind, config, shape_of(hf.to_dict())),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_DP_SIZE": "1",  # read only where our argument is 1 too
    }


def model_folder(hf: PreTrainedConfig, config: Config, cleanup: ExitStack) -> str:
    """It has no weights, and no generation_config.json to bring sampling defaults of its own."""
    hf, folder = copy.deepcopy(hf), cleanup.enter_context(guarded_folder("msrl-vllm-"))
    hf.architectures = [shape_of(hf.to_dict()).model_class]
    # The trainer takes any length, but vLLM's rotary table ends here. YaRN may derive its scale from it.
    if hf.rope_parameters["rope_type"] != "yarn":
        hf.max_position_embeddings = max(hf.max_position_embeddings, config.max_sample_tokens)
    # A kernel may keep its own form of the head, and vLLM renews that only if the head itself is sent.
    hf.tie_word_embeddings = False
    hf.save_pretrained(folder)
    return folder


def engine_options(hf: PreTrainedConfig, config: Config, kind: str, folder: str) -> dict[str, Any]:
    """All but those of the executor, of sleep and of weight transfer."""
    settings = config.generate
    return {
        "model": folder,
        "load_format": vllm_platform.LOAD_FORMAT,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "tensor_parallel_size": settings.infer_tensor_parallel_size,
        "data_parallel_size": settings.infer_expert_parallel_size,
        "enable_expert_parallel": settings.spreads_experts,
        "expert_placement_strategy": "linear",  # which KeptExperts counts on
        "dtype": settings.dtype,
        "seed": settings.sampling_config.seed,
        "logprobs_mode": "raw_logprobs",
        "max_model_len": config.max_sample_tokens,
        "max_num_seqs": settings.max_num_seqs,
        "max_num_batched_tokens": max(settings.max_num_batched_tokens, settings.max_num_seqs or 0),
        "enable_chunked_prefill": True,
        "enable_prefix_caching": settings.enable_prefix_caching,
        "enable_return_routed_experts": config.rl.routing_replay,
        "gpu_memory_utilization": settings.gpu_memory_utilization,
        "enforce_eager": settings.enforce_eager,
        # As in the trainer. By default a delta net's state would be rounded after every token.
        **({"mamba_ssm_cache_dtype": "float32"} if shape_of(hf.to_dict()).delta else {}),
        **vllm_platform.vllm_options(kind, settings, Path(folder)),
    }


def as_vllm_holds_them(
    tensors: Iterable[tuple[str, Tensor]], hf: PreTrainedConfig, config: Config
) -> Iterator[tuple[str, Tensor]]:
    """vLLM gives log-probs either before the temperature or after top-k and top-p. We need them between.

    Logits are linear in the final norm's weight, so that takes the temperature, and vLLM samples at 1.
    """
    temperature = config.generate.sampling_config.temperature
    family = family_of(hf.model_type)
    offset = family.norm_offset
    # Its loader wants an expert's weights the way round that the family's files have them.
    transposed = tuple(part for stack in family.stacks.values() if stack.transposed for part in stack.parts)
    wrapped = () if family.vllm_finds_wrapped else _wrapped_modules(hf, config)
    for name, tensor in tensors:
        if name.endswith(transposed):
            tensor = tensor.T.contiguous()
        module, _, kind = name.rpartition(".")
        if module.endswith(wrapped):
            name = f"{module}.base_layer.{kind}"
        yield name, (tensor.float() + offset) / temperature - offset if name == FINAL_NORM else tensor
        if hf.tie_word_embeddings and name == EMBEDDING:
            yield HEAD, tensor


def _wrapped_modules(hf: PreTrainedConfig, config: Config) -> tuple[str, ...]:
    """vLLM wraps all of a fused layer, if any part of it has an adapter."""
    shape = shape_of(hf.to_dict())
    adapted, parts = adapted_linears(shape, config.actor.lora.lora_target_modules), linears(shape)
    return tuple(module for linear in adapted for module in parts[linear])


class Response:
    """One assignment, as vLLM is asked for it and as it answers."""

    def __init__(
        self, assignment: Assignment, config: Config, shape: Shape, stops: Stops, eos_ids: Sequence[int]
    ) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling, (_, request, sampled) = config.generate.sampling_config, assignment
        self.progress, self._shape, self._with_routes = Progress(), shape, request.with_routes
        self._stop_ids, self._strings = stops.ids(eos_ids), stops.strings(assignment)
        self.prompt = {"prompt_token_ids": request.context.tolist() + sampled.tolist()}
        self.parameters = SamplingParams(
            # An int64. From the same seed, vLLM's V1 runner would repeat a resumed response's first noise.
            seed=(request.seed + len(sampled) * SEED_STRIDE) % 2**63,
            temperature=0.0 if request.greedy else 1.0,
            top_k=max(sampling.top_k, 0),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            max_tokens=assignment.most_tokens(config.generate, config.max_sample_tokens) - len(sampled),
            ignore_eos=True,  # our list is the only one
            stop_token_ids=list(self._stop_ids),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,  # an abort returns nothing, so tokens are kept as they come
        )

    def keep(self, output: Any) -> Progress:
        """Returns the new tokens. vLLM has no tokenizer, so at a stop string the caller must abort."""
        (drawn,), new = output.outputs, Progress()
        for place, token in enumerate(drawn.token_ids):
            stops = token in self._stop_ids or bool(self._strings and self._strings.completed_by(token))
            is_last = len(self.progress.ids) + place + 1 == self.parameters.max_tokens
            new.add(token, drawn.logprobs[place][token].logprob, stops, is_last)
            if stops:
                break
        if output.finished and not new.finished:
            raise RunError(f"vLLM ended a response before its stop or its limit: {drawn.finish_reason}.")
        self.progress.extend(new.ids, new.log_probs, new.finished)
        if output.finished and self._with_routes:  # vLLM gives none for a request that it did not finish
            new.routes = self._routes(drawn.routed_experts)
        self.progress.stopped, self.progress.routes = new.stopped, new.routes
        return new

    def _routes(self, chosen: Ints | None) -> Ints:
        """vLLM has a column for every layer, with zeros where it saw no router."""
        shape, rows = self._shape, len(self.prompt["prompt_token_ids"]) + len(self.progress.ids) - 1
        if chosen is not None and len(chosen) >= rows and chosen.shape[1:] == (shape.layers, shape.top_k):
            routes = as_routes(chosen[:rows, np.logical_not(shape.is_dense)], shape.experts)
            if chosen.max() < shape.experts and (routes[..., 1:] > routes[..., :-1]).all():
                return routes
        found = "none" if chosen is None else f"an array of {list(chosen.shape)} that does not hold them"
        raise RunError(
            f"vLLM was asked for the {shape.top_k} experts of {rows} tokens in {shape.layers} layers, and "
            f"returned {found}. Set rl_config.routing_replay=false, or generate_config.backend=builtin."
        )
