"""The scheduler, which gives every request one token a step."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from vllm.sampling import SamplingParams, decode
from vllm.weights import gather

Prompt = tuple[int, ...]


class LLMEngine:
    """Tensor-parallel peers share out the prompts here. Like vLLM's, they must make the same calls."""

    def __init__(self, model: PreTrainedModel, tp: dist.ProcessGroup, ranks: dist.ProcessGroup) -> None:
        self._model, self._tp, self._ranks = model, tp, ranks
        self._numbers = itertools.count()
        self._decoders: list[Iterator[list[SimpleNamespace]]] = []
        self.unfinished: set[str] = set()
        self.steps = 0

    def add(self, requests: list[tuple[Prompt, SamplingParams]], prefixes: dict[Prompt, Tensor]) -> list[str]:
        assert all(theirs == requests for theirs in gather(requests, self._tp)), "vLLM would hang"
        ids = [str(next(self._numbers)) for _ in requests]
        self.unfinished.update(ids)
        by_prompt: dict[Prompt, dict[str, SamplingParams]] = defaultdict(dict)
        for request_id, (prompt, parameters) in zip(ids, requests, strict=True):
            by_prompt[prompt][request_id] = parameters
        own = list(by_prompt.items())[self._tp.rank() :: self._tp.size()]
        self._decoders = [decode(self._model, prompt, samples, prefixes) for prompt, samples in own]
        return [f"{request_id}-internal" for request_id in ids]

    def abort_request(self, request_ids: list[str], internal: bool = False) -> None:
        self.unfinished -= {name.removesuffix("-internal" if internal else "") for name in request_ids}
        assert not self.unfinished, "the stand-in aborts all requests or none"
        self._decoders = []

    def has_unfinished_requests(self) -> bool:
        """A collective of the whole engine, whose idle ranks go on stepping for their experts' sake."""
        busy = torch.tensor(len(self.unfinished))
        dist.all_reduce(busy, group=self._ranks)
        return bool(busy)

    @torch.no_grad()
    def step(self) -> list[SimpleNamespace]:
        self.steps += 1
        own = [output for decoder in self._decoders for output in next(decoder, [])]
        shares = gather((len(self.unfinished), own), self._tp)
        assert len({waiting for waiting, _ in shares}) == 1, "vLLM would hang"
        finished = [output for _, outputs in shares for output in outputs]
        self.unfinished -= {output.request_id for output in finished}
        return finished
