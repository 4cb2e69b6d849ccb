"""The scheduler, which gives every running request one token a step."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from vllm.lora.manager import LoRAManager
from vllm.lora.request import LoRARequest
from vllm.sampling import decode
from vllm.sampling_params import SamplingParams
from vllm.weights import gather

Prompt = tuple[int, ...]


class LLMEngine:
    """Tensor-parallel peers share out the prompts here. Like vLLM's, they must make the same calls."""

    def __init__(
        self,
        model: PreTrainedModel,
        options: dict[str, Any],
        groups: tuple[dist.ProcessGroup, dist.ProcessGroup],
        prepare: Callable[[dict[str, Tensor] | None], None],
    ) -> None:
        self._model, self._options, (self._tp, self._ranks), self._prepare = model, options, groups, prepare
        self._decoders: list[tuple[set[str], Iterator[list[SimpleNamespace]]]] = []
        self._waiting: dict[str, tuple[Prompt, SamplingParams]] = {}
        self._may_step = False
        self.unfinished: set[str] = set()
        self.prefixes: dict[Prompt, Tensor] = {}
        self.steps = 0
        self._adapters = LoRAManager(options) if options.get("enable_lora") else None
        self._lora_request: LoRARequest | None = None  # of every unfinished request

    def add_lora(self, request: LoRARequest) -> bool:
        assert self._adapters, "LoRA is not enabled"
        self._adapters.add(request)
        return True

    def add_request(
        self,
        request_id: str,
        prompt: dict[str, list[int]],
        params: SamplingParams,
        lora_request: LoRARequest | None = None,
    ) -> str:
        """Without a `lora_request`, the base alone answers."""
        assert not self.unfinished or lora_request == self._lora_request, "there is one slot for adapters"
        self._lora_request = lora_request
        if lora_request:
            self.add_lora(lora_request)
        ids = tuple(prompt["prompt_token_ids"])
        assert isinstance(request_id, str) and request_id not in self.unfinished
        assert len(ids) + params.max_tokens <= self._options["max_model_len"]
        self.unfinished.add(request_id)
        self._waiting[request_id] = ids, params
        return f"{request_id}-internal"

    def abort_request(self, request_ids: list[str]) -> None:
        """No output follows, so what the caller has not collected is lost."""
        self.unfinished -= set(request_ids)
        self._waiting = {name: request for name, request in self._waiting.items() if name in self.unfinished}
        for samples, _ in self._decoders:
            samples -= set(request_ids)  # an id may come back, as a new request
        self._decoders = [entry for entry in self._decoders if entry[0]]

    def has_unfinished_requests(self) -> bool:
        """A collective of the whole engine, whose idle ranks go on stepping for their experts' sake."""
        assert not self._may_step, "an idle rank of vLLM would run a dummy batch that its peers do not"
        self._may_step = any(gather(len(self.unfinished), self._ranks))
        return self._may_step

    @torch.no_grad()
    def step(self) -> list[SimpleNamespace]:
        assert self._may_step, "vLLM would hang"
        self._may_step, self.steps = False, self.steps + 1
        self._prepare(self._adapters.updates if self._adapters and self._lora_request else None)
        self._schedule()
        own = [out for live, decoder in self._decoders for out in next(decoder, []) if out.request_id in live]
        outputs = [output for share in gather(own, self._tp) for output in share]
        self.abort_request([output.request_id for output in outputs if output.finished])
        return outputs

    def _schedule(self) -> None:
        state = (self.unfinished, list(self._waiting.items()))
        assert all(theirs == state for theirs in gather(state, self._tp)), "vLLM would hang"
        room = (self._options["max_num_seqs"] or 256) - len(self.unfinished) + len(self._waiting)
        by_prompt: dict[Prompt, dict[str, SamplingParams]] = defaultdict(dict)
        for request_id in list(islice(self._waiting, room)):
            prompt, params = self._waiting.pop(request_id)
            by_prompt[prompt][request_id] = params
        prefixes = self.prefixes if self._options["enable_prefix_caching"] else {}
        for prompt, samples in list(by_prompt.items())[self._tp.rank() :: self._tp.size()]:
            decoder = decode(
                self._model, prompt, samples, prefixes, self._options["enable_return_routed_experts"]
            )
            self._decoders.append((set(samples), decoder))
