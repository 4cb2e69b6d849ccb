"""An update with the fused forms off and on, at real shapes and on random weights.

    python -m benchmarks.fusions --device cuda [dense] [experts]

Both variants run in this process, one after the other. The profiler counts the device's real kernels.
"""

import argparse
import gc
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from mindspeed_rl_port.algorithms.losses import sft_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.cluster.group import LOOPBACK_ENVIRONMENT
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.mindspeed.model_blocks import hf_config_from_block
from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.devices.fused_check import names_of
from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.estimate import estimate
from mindspeed_rl_port.models.architecture import read_architecture, tensor_shapes
from mindspeed_rl_port.models.shards import Reader
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.packing.sharing import with_sharing
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.weights.source import WeightSource
from simulator.tiny import make_config

MICRO_BATCHES, GROUP, PROMPT_TOKENS, TOP_KERNELS = 2, 8, 128, 14


class Workload(NamedTuple):
    preset: str
    layers: int
    tokens: int  # of a micro-batch, if its prompts were not shared
    sample_tokens: int


WORKLOADS = {
    "dense": Workload("grpo_qwen25_05b_H100", 24, 16384, 1024),
    "experts": Workload("dapo_qwen3_30b_a3b_16xH100", 2, 8192, 1024),
}


@dataclass(frozen=True)
class _DrawnOnDevice(WeightSource):
    """Drawing billions of weights on the host would take longer than all the rest."""

    device: str = "cpu"

    def reader(self) -> Reader:
        generator = torch.Generator(self.device).manual_seed(0)

        def read(name: str, index: tuple[slice, ...]) -> torch.Tensor:
            values = torch.randn(self.shapes[name], device=self.device, generator=generator) * 0.02
            return (values + name.endswith("norm.weight"))[index]

        return read


def _micro_batch(work: Workload, vocabulary: int, seed: int) -> list[Sample]:
    """Groups of responses to a shared prompt. Each seed gives other lengths, as in a run."""
    draw = partial(np.random.default_rng(seed).integers, 1, vocabulary, dtype=np.int32)
    samples = []
    for group in range(work.tokens // work.sample_tokens // GROUP):
        prompt, length = draw(PROMPT_TOKENS), work.sample_tokens - PROMPT_TOKENS - seed
        samples += [Sample(group, prompt, draw(length)) for _ in range(GROUP)]
    return weighted(with_sharing(samples), token_level=True)


def _config(work: Workload, device: str, folder: str, fused: bool) -> Config:
    rows = work.tokens // work.sample_tokens
    run = {
        "seq_length": work.sample_tokens,
        "global_batch_size": rows * MICRO_BATCHES,
        "micro_batch_size": rows,
    }
    keys = {"fused_kernels": fused, "moe_grouped_gemm": fused, "transformer_impl": "local"}
    keys["use_distributed_optimizer"] = load_config(work.preset).actor.optimizer.use_distributed_optimizer
    return make_config(folder, "sft", run | {"device": device, "bf16": True}, **keys)


def measure(work: Workload, device: str, fused: bool, updates: int, sizes: dict[str, Any]) -> None:
    fields = hf_config_from_block(load_config(work.preset).actor) | {"num_hidden_layers": work.layers} | sizes
    hf, module = read_architecture(fields, work.preset), torch.get_device_module(device)
    source = _DrawnOnDevice("", fields, hf, tensor_shapes(hf, False), {}, 0, [], device=device)
    with tempfile.TemporaryDirectory() as folder:
        config, started = _config(work, device, folder, fused), time.perf_counter()
        before = 0 if device == "cpu" else module.memory_allocated()
        worker = Worker(config, {"actor": source}, device, 0, 1, Path(folder, "store").as_uri())
        try:
            print(f"  start-up {time.perf_counter() - started:.1f} s", *worker.notices(), sep="\n  ")
            print(f"  fused: {', '.join(names_of(worker.offloaders['actor'].engine.fused)) or 'nothing'}")
            batches = [
                [_micro_batch(work, hf.vocab_size, MICRO_BATCHES * update + n) for n in range(MICRO_BATCHES)]
                for update in range(updates)
            ]
            _report(partial(_update, worker), batches, device, before)
            planned = estimate(config, {"actor": shape_of(fields)}, None).total("update")
            print(f"  msrl plan, for {work.tokens:,} tokens with nothing shared: {planned / 2**30:.2f} GiB")
        finally:
            _free(worker)


def _free(worker: Worker) -> None:
    """Megatron's models outlive their worker, and two would crowd the device."""
    for chunk in worker.offloaders["actor"].engine.chunks:
        for weight in chunk.parameters():
            for tensor in (weight, weight.main_grad, weight.main_param):
                tensor.untyped_storage().resize_(0)
    worker.close()


def _update(worker: Worker, micro_batches: list[list[Sample]]) -> tuple[float, float, float]:
    """The loss, the gradient's norm and the seconds."""
    started = time.perf_counter()
    loss = worker.backward("actor", micro_batches, sft_loss, total_tokens=1)["loss"]
    norm = worker.step("actor", 1e-6)
    torch.get_device_module(worker.device.place).synchronize()
    return loss, norm, time.perf_counter() - started


def _report(update: Callable[..., Any], batches: list[Any], device: str, before: int) -> None:
    module = torch.get_device_module(device)
    loss, norm, first = update(batches[0])
    print(f"  first update {first:.2f} s, loss {loss:.5f}, gradient norm {norm:.5f}")
    if device != "cpu":
        module.reset_peak_memory_stats()
    seconds = [update(batch)[2] for batch in batches[1:]]
    tokens = sum(len(s.prompt) + len(s.response) for samples in batches[-1] for s in samples)
    print(f"  an update of {tokens:,} tokens: median {median(seconds):.4f} s, slowest {max(seconds):.4f} s")
    if device == "cpu":
        return
    print(f"  peak {(module.max_memory_allocated() - before) / 2**30:.2f} GiB")
    with profile(activities=[getattr(ProfilerActivity, device.upper())]) as profiler:
        update(batches[-1])
    kernels = [event for event in profiler.key_averages() if event.device_type.name != "CPU"]
    kernels.sort(key=lambda event: -event.device_time_total)
    busy = sum(event.device_time_total for event in kernels) / 1e3
    print(f"  {sum(event.count for event in kernels):,} kernels and copies, which take {busy:.1f} ms:")
    for place, event in enumerate(kernels):
        if place < TOP_KERNELS or event.key.startswith("triton"):
            name = event.key.replace("at::native::", "").replace("(anonymous namespace)::", "")
            milliseconds = event.device_time_total / 1e3
            print(f"  {milliseconds:7.1f} ms {event.count:5} x {name.removeprefix('void ')[:90]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="|".join(WORKLOADS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--updates", type=int, default=6, help="the first is not timed")
    parser.add_argument("--small", action="store_true", help="one narrow layer, to try the benchmark itself")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    os.environ.update(LOOPBACK_ENVIRONMENT, NCCL_SOCKET_IFNAME="lo")
    quiet_libraries()
    small = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 16, "vocab_size": 512}
    failed = False
    for name in args.workloads or WORKLOADS:
        work = (
            WORKLOADS[name]._replace(layers=1, tokens=1280, sample_tokens=160)
            if args.small
            else WORKLOADS[name]
        )
        for fused in (False, True):
            print(
                f"{name}: {work.layers} layers of {work.preset}, fusions {'on' if fused else 'off'}",
                flush=True,
            )
            try:
                measure(work, args.device, fused, args.updates, small if args.small else {})
            except Exception:  # the other variants are still worth their figures
                traceback.print_exc()
                failed = True
            gc.collect()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
