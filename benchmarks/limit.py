"""The least time that a workload could take, from its FLOPs and bytes and the device's measured rates."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from benchmarks.resident import settled_clock
from benchmarks.workloads import Workload
from mindspeed_rl_port.families import shape_of

BF16 = 2
# Clearing and norming the gradient; Adam's four reads and three writes; rounding the master to bf16.
OPTIMIZER_BYTES = 4 + 4 + 7 * 4 + 4 + BF16


class Rates(NamedTuple):
    flops: float  # a second
    bytes: float


def measure_rates(model: PreTrainedConfig, device: str, dtype: torch.dtype) -> Rates:
    """The three products of an MLP's first layer, and the faster of reading memory and updating it."""
    rows = 2048 if device == "cpu" else 1 << 17  # enough to hide a kernel's launch
    shapes = ((rows, model.hidden_size), (2 * model.intermediate_size, model.hidden_size))
    inputs, weight = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    outputs, memory = inputs @ weight.T, torch.ones(1 << 27, device=device)
    products = [(inputs, weight.T), (outputs, weight), (outputs.T, inputs)]
    seconds = sum(_seconds(partial(torch.mm, a, b, out=a @ b), device) for a, b in products)
    streams = memory.nbytes / _seconds(memory.sum, device), 2 * memory.nbytes / _seconds(memory.neg_, device)
    return Rates(3 * 2 * rows * weight.numel() / seconds, max(streams))


def _seconds(action: Callable[[], object], device: str) -> float:
    """The best of several, since a limit is what the device can do."""
    times = []
    for _ in range(5):
        start = settled_clock(device)
        action()
        times.append(settled_clock(device) - start)
    return min(times)


def least_seconds(workload: Workload, model: PreTrainedConfig, rates: Rates) -> float:
    """Each prompt is computed once. A decoding step takes the longer of its FLOPs and its bytes."""
    layers, hidden = model.num_hidden_layers, model.hidden_size
    query, key = (
        heads * shape_of(model.to_dict()).head_dim
        for heads in (model.num_attention_heads, model.num_key_value_heads)
    )
    linear = layers * hidden * (2 * query + 2 * key + 3 * model.intermediate_size)
    head = model.vocab_size * hidden

    def flops(tokens: float, scored: float, pairs: float) -> float:
        return 2 * (tokens * linear + scored * head) + 4 * pairs * layers * query

    prompts = [prompt for prompt, _ in workload.groups]
    samples = [(prompt, answer) for prompt, answers in workload.groups for answer in answers]
    turns, result = workload.turns, workload.result_tokens

    def after(earlier: int, tokens: int, scored: int) -> float:
        return flops(tokens, scored, tokens * (earlier + tokens / 2))

    # Each turn of a sample, as its prompt, the tokens between that and the turn, and its answer.
    by_turn = [[(prompt, n * (answer + result), answer) for prompt, answer in samples] for n in range(turns)]
    prefill = sum(after(0, prompt, 0) for prompt in prompts)
    prefill += sum(after(p + lead - result, result, 0) for rows in by_turn[1:] for p, lead, _ in rows)
    forward = prefill + sum(after(p + lead, answer, answer) for rows in by_turn for p, lead, answer in rows)
    weights = linear + head * (1 if model.tie_word_embeddings else 2)
    update = 3 * forward / rates.flops + weights * OPTIMIZER_BYTES / rates.bytes
    if workload.algorithm == "dpo":
        return update + forward / rates.flops

    def decode(rows: list[tuple[int, int, int]], step: int) -> float:
        unfinished = [(prompt, lead + step) for prompt, lead, answer in rows if step < answer]
        work = sum(flops(1, 1, prompt + own) for prompt, own in unfinished)
        cached = 2 * layers * key * (sum(prompts) + sum(own for _, own in unfinished))
        return max(work / rates.flops, (linear + head + cached) * BF16 / rates.bytes)

    decoding = sum(decode(rows, step) for rows in by_turn for step in range(1, max(workload.answers)))
    return update + prefill / rates.flops + decoding
