"""Sampling whose noise comes from a request's seed and not from the position, as in vLLM's V1 runner."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from vllm.sampling_params import RequestOutputKind, SamplingParams


def decode(
    model: PreTrainedModel,
    prompt: tuple[int, ...],
    requests: dict[str, SamplingParams],
    prefixes: dict[tuple[int, ...], Tensor],
    with_routes: bool,
) -> Iterator[list[SimpleNamespace]]:
    """The samples of one prompt, which share its KV cache. Each step yields their outputs."""
    samples = {name: SimpleNamespace(token_ids=[], logprobs=[]) for name in requests}
    generators = {name: torch.Generator().manual_seed(request.seed) for name, request in requests.items()}
    cache = DynamicCache(config=model.config)
    # The cache goes by position, since its name differs between the versions of transformers.
    prefill = model(torch.tensor([prompt]), None, None, cache, use_cache=True, logits_to_keep=1)
    logits = prefixes.setdefault(prompt, prefill.logits[:, -1]).expand(len(requests), -1)
    routes = {name: [_last_routes(model)] for name in requests} if with_routes else {}
    cache.reorder_cache(torch.zeros(len(requests), dtype=torch.long))
    running = list(requests)
    while True:
        kept, outputs = [], []
        for row, (name, log_probs) in enumerate(zip(running, logits.log_softmax(1), strict=True)):
            request, sample = requests[name], samples[name]
            token = _draw(log_probs, request, generators[name])
            sample.token_ids.append(token)
            if request.logprobs is not None:
                sample.logprobs.append({token: SimpleNamespace(logprob=float(log_probs[token]))})
            stops = [*request.stop_token_ids, *([] if request.ignore_eos else [model.config.eos_token_id])]
            finished = token in stops or len(sample.token_ids) == request.max_tokens
            first = -1 if request.output_kind == RequestOutputKind.DELTA else 0
            shown = SimpleNamespace(token_ids=sample.token_ids[first:], logprobs=sample.logprobs[first:])
            # Only a request that vLLM itself finishes has them, and its last token has not run.
            shown.routed_experts = torch.cat(routes[name]).numpy() if finished and routes else None
            outputs.append(SimpleNamespace(request_id=name, finished=finished, outputs=[shown]))
            if not finished:
                kept.append(row)
        yield outputs
        if not kept:
            return
        if len(kept) < len(running):
            cache.reorder_cache(torch.tensor(kept))
            running = [running[row] for row in kept]
        last = torch.tensor([samples[name].token_ids[-1:] for name in running])
        logits = model(last, None, None, cache, use_cache=True).logits[:, -1]
        for name, row in zip(running, _last_routes(model).split(1) if routes else (), strict=False):
            routes[name].append(row)


def _last_routes(model: PreTrainedModel) -> Tensor:
    """[token, layer, choice], in no order, and zero in a dense layer."""
    chosen = {layer.number: layer.router.last for layer in model.moe_layers}
    zeros = torch.zeros_like(next(iter(chosen.values())))
    routes = torch.stack([chosen.get(number, zeros) for number in range(len(model.model.layers))], dim=1)
    return routes.to(
        torch.uint8 if len(model.model.layers[max(chosen)].mlp.experts.down_proj) <= 256 else torch.uint16
    )


def _draw(log_probs: Tensor, request: SamplingParams, generator: torch.Generator) -> int:
    if not request.temperature:
        return int(log_probs.argmax())
    probs = (log_probs.double() / request.temperature).softmax(0)
    if request.min_p:
        probs[probs < request.min_p * probs.max()] = 0
    if 0 < request.top_k < len(probs):
        probs[probs < probs.topk(request.top_k).values[-1]] = 0
    if request.top_p < 1:
        falling, order = probs.sort(descending=True)
        probs[order[falling.cumsum(0) - falling >= request.top_p * falling.sum()]] = 0
    # A race of exponential clocks, as in vLLM. Rounding in the weights almost never changes its winner.
    return int((probs / torch.empty_like(probs).exponential_(generator=generator)).argmax())
