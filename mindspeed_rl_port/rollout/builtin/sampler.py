"""The built-in sampler: transformers' model code over our own cache, with a whole replica on each rank."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from mindspeed_rl_port.config.schema.generation import GenerateConfig
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.rollout.builtin.cache import GroupCache
from mindspeed_rl_port.rollout.builtin.choose import choose_tokens
from mindspeed_rl_port.rollout.builtin.lean_model import LeanModel
from mindspeed_rl_port.rollout.interruption import is_interrupted
from mindspeed_rl_port.rollout.requests import Completion, Request

# What `max_num_seqs` is chosen from when it is unset.
CACHE_BYTES = 2 << 30
MOST_ROWS = 256


class Sampler:
    """It has no weights until the first `load`."""

    def __init__(self, hf: PreTrainedConfig, settings: GenerateConfig, device: torch.device) -> None:
        self._settings, self._sampling, self._device = settings, settings.sampling_config, device
        self._model = LeanModel(hf, getattr(torch, settings.dtype), device)
        # A CPU's bf16 products copy a slice of the cache before they read it.
        self._cache_dtype = torch.float32 if device.type == "cpu" else self._model.dtype
        values_per_token = hf.num_hidden_layers * shape_of(hf.to_dict()).cached_values(1, in_vllm=False)
        self._token_bytes = values_per_token * self._cache_dtype.itemsize

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._model.load(tensors)

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], stop_ids: Sequence[int]) -> list[Completion]:
        stops = torch.tensor(
            [] if self._sampling.ignore_eos else stop_ids, dtype=torch.long, device=self._device
        )
        waves = takewhile(lambda _: not is_interrupted(), self._waves(requests))
        return [completion for wave in waves for completion in self._complete(wave, stops)]

    def _waves(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Requests that run together. A group is cut only if it is larger than a wave."""
        longest = max((len(request.prompt) for request in requests), default=0) + self._sampling.max_tokens
        limit = self._settings.max_num_seqs or min(
            max(CACHE_BYTES // (longest * self._token_bytes), 1), MOST_ROWS
        )
        wave: list[Request] = []
        for request in requests:
            for start in range(0, len(request.seeds), limit):
                part = replace(request, seeds=request.seeds[start : start + limit])
                if sum(len(other.seeds) for other in (*wave, part)) > limit:
                    yield wave
                    wave = []
                wave.append(part)
        if wave:
            yield wave

    def _complete(self, wave: list[Request], stops: Tensor) -> list[Completion]:
        to_device = partial(torch.as_tensor, device=self._device)
        most = self._sampling.max_tokens
        prompt_lengths = [len(request.prompt) for request in wave]
        samples = [len(request.seeds) for request in wave]
        cache = GroupCache(prompt_lengths, samples, most, self._device, self._cache_dtype)
        hidden = self._prefill(wave, cache)[cache.group]

        starts = to_device(prompt_lengths)[cache.group]
        room = torch.full_like(starts, most)
        if self._settings.max_model_len:
            room = room.minimum(self._settings.max_model_len - starts)
        greedy = to_device([request.greedy for request in wave])[cache.group]
        generators = (np.random.default_rng(seed) for request in wave for seed in request.seeds)
        uniforms = to_device(np.stack([1 - generator.random(most, np.float32) for generator in generators]))
        ids, log_probs = torch.zeros_like(uniforms, dtype=torch.long), torch.zeros_like(uniforms)
        lengths = torch.zeros_like(starts)

        live = torch.arange(len(starts), device=self._device)
        for step in range(most):
            scores = self._model.logits(hidden).float().div_(self._sampling.temperature).log_softmax(1)
            drawn = choose_tokens(scores, uniforms[live, step], self._sampling)
            tokens = torch.where(greedy[live], scores.argmax(1), drawn) if greedy.any() else drawn
            ids[live, step], log_probs[live, step] = tokens, scores.gather(1, tokens[:, None])[:, 0]
            lengths[live] = step + 1
            finished = torch.isin(tokens, stops) | (room[live] <= step + 1)
            if finished.all() or is_interrupted():
                break
            if finished.any():
                live = live[cache.drop(finished)]
            hidden = self._model.hidden(ids[live, step, None], starts[live, None] + step, cache.decode)[:, 0]
            cache.written += 1
        rows = zip(ids.int().cpu().numpy(), log_probs.cpu().numpy(), lengths.tolist(), strict=True)
        return [Completion(row[:length].copy(), values[:length].copy()) for row, values, length in rows]

    def _prefill(self, wave: list[Request], cache: GroupCache) -> Tensor:
        """The hidden state after each prompt. Prompts run end to end, up to max_num_batched_tokens a pass."""
        last, start = [], 0
        while start < len(wave):
            ends = np.cumsum([len(request.prompt) for request in wave[start:]])
            count = max(int((ends <= self._settings.max_num_batched_tokens).sum()), 1)
            prompts = [
                torch.tensor(request.prompt, dtype=torch.long) for request in wave[start : start + count]
            ]
            positions = torch.cat([torch.arange(len(prompt)) for prompt in prompts])
            attend = partial(cache.prefill, groups=range(start, start + count))
            last.append(
                self._model.hidden(torch.cat(prompts)[None], positions[None], attend)[0, ends[:count] - 1]
            )
            start += count
        return torch.cat(last)
