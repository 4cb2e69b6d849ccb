"""An update at Qwen2.5-0.5B's shapes, on random weights: ours, plain transformers' and the plan's."""

import copy
import gc
import os
import time
from statistics import median
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from mindspeed_rl_port.algorithms.losses import sft_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.mindspeed.model_blocks import hf_config_from_block
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.estimate import estimate
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.weights.opening import open_source
from simulator.tiny_tokenizer import save_tiny_tokenizer
from tests.hardware.cluster import LocalCluster
from tests.hardware.workers import Gauged, peak_since
from tests.support.tiny import make_config

LEARNING_RATE, MICRO_BATCHES = 1e-6, 2


class Workload(NamedTuple):
    layers: int
    tokens: int  # of a sample
    rows: int  # of a micro-batch
    updates: int  # The first makes Adam's moments and warms up, so it is not timed.


class Measurement(NamedTuple):
    loss: float  # of the first update
    grad_norm: float
    seconds: float  # the median
    peak: int


def workload(kind):
    if os.environ.get("MSRL_SIMULATE"):
        return Workload(layers=1, tokens=32, rows=2, updates=2)
    # With 8 rows, transformers' logits and activations alone take about 30 GiB.
    roomy = torch.get_device_module(kind).get_device_properties(0).total_memory > 55 * 2**30
    return Workload(layers=24, tokens=1024, rows=8 if roomy else 2, updates=6)


def measure(kind, keys, work, folder, pool):
    """Ours, transformers' and the bytes that `msrl plan` gives for the update."""
    fields = hf_config_from_block(load_config("grpo_qwen25_05b_H100").actor) | {
        "num_hidden_layers": work.layers
    }
    save_tiny_tokenizer(folder)  # from a folder with nothing else, the weights are drawn
    count = work.rows * MICRO_BATCHES
    run = {"seq_length": work.tokens, "global_batch_size": count, "micro_batch_size": work.rows}
    config = make_config(folder, "sft", run | {"device": kind, "bf16": True}, **keys)
    source = open_source("actor", config.actor, fields, config.run)
    samples = ragged_batch([(1, [work.tokens - 1])] * count, source.config.vocab_size)
    with LocalCluster(config, pool) as cluster:
        actor = start_roles(config, {"actor": source}, cluster, Gauged)["actor"]

        def update():
            metrics = actor.update(weighted(samples, token_level=True), sft_loss, LEARNING_RATE)
            (peak,) = actor.group.call_all("peak")
            return metrics["actor/loss"], metrics["actor/grad_norm"], peak

        ours = _timed(update, work)
    with LocalCluster(config, pool) as cluster:
        (plain,) = cluster.start(Plain, 1).call_all("measure", kind, source, samples, work)
    return ours, plain, estimate(config, {"actor": shape_of(fields)}, None).total("update")


def _timed(update, work):
    """`update` returns only once the device has finished."""
    results = []
    for _ in range(work.updates):
        started = time.perf_counter()
        results.append((*update(), time.perf_counter() - started))
    losses, norms, peaks, seconds = zip(*results, strict=True)
    return Measurement(losses[0], norms[0], median(seconds[1:]), max(peaks))


class Plain:
    """transformers with its own attention and loss: bf16 weights, and fp32 masters under torch's AdamW."""

    def __init__(self, *group):
        pass

    def measure(self, kind, source, samples, work):
        gc.collect()
        peak, place = peak_since(kind), torch.empty(0, device=kind).device
        with place:
            model = AutoModelForCausalLM.from_config(copy.deepcopy(source.config), dtype=torch.bfloat16)
        read, weights = source.reader(), dict(model.named_parameters())
        for name, weight in weights.items():
            weight.detach().copy_(read(name, (slice(None),)))
        masters = [weight.detach().float() for weight in weights.values()]
        adam = torch.optim.AdamW(masters, LEARNING_RATE, fused=kind == "cuda")
        ids = torch.tensor([[*sample.prompt, *sample.response] for sample in samples]).to(place)

        def update():
            total = 0
            for rows in ids.split(work.rows):
                loss = model(rows, labels=rows, use_cache=False).loss / MICRO_BATCHES
                loss.backward()
                total += loss.detach()
            for master, weight in zip(masters, weights.values(), strict=True):
                master.grad, weight.grad = weight.grad.float(), None
            norm = torch.nn.utils.clip_grad_norm_(masters, 1.0)
            adam.step()
            adam.zero_grad()
            for master, weight in zip(masters, weights.values(), strict=True):
                weight.detach().copy_(master)
            return float(total), float(norm), peak()

        return _timed(update, work)

    def close(self):
        pass
