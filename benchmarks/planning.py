"""The planner and Layout at a cluster's sizes, with no model: python -m benchmarks.planning"""

import time
import tracemalloc
from itertools import groupby
from typing import NamedTuple

import numpy as np

from benchmarks.tables import print_table
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.packing.layout import Layout
from mindspeed_rl_port.packing.planner import Planner
from mindspeed_rl_port.packing.sample import Sample
from mindspeed_rl_port.packing.sharing import with_sharing
from mindspeed_rl_port.packing.stream import build_stream

RANKS, SAMPLES, GROUP, LONGEST, LONGEST_PROMPT = 256, 8192, 16, 32_768, 2048
STEP = 512  # samples, as in the long-context DAPO presets
HIDDEN, FFN = 5120, 27_648  # Qwen2.5-32B
TOKEN_FLOPS, PAIR_FLOPS = 2 * HIDDEN * (2.4 * HIDDEN + 3 * FFN), 4 * HIDDEN  # of a layer


class Sizes(NamedTuple):
    tp: int
    pp: int
    ulysses: int
    ring: int

    @property
    def cp(self) -> int:
        return self.ulysses * self.ring

    def planner(self) -> Planner:
        return Planner(RANKS // (self.tp * self.pp * self.cp), LONGEST, attention_span=2 * HIDDEN + 1.5 * FFN)


class Waste(NamedTuple):
    useful: float  # the share of computed tokens that are not padding
    distinct: float  # nor a prompt's repeat
    distinct_if_padded: float  # with each sequence apart, and padded to a multiple of 2 * TP * CP
    busiest_replica: float  # of the mean
    busiest_ring_rank: float


LAYOUTS = {
    "TP8, DP32": Sizes(8, 1, 1, 1),
    "TP8, PP2, ring 2, DP8": Sizes(8, 2, 1, 2),
    "TP4, ring 8, DP8": Sizes(4, 1, 1, 8),
    "TP2, Ulysses 4, DP32": Sizes(2, 1, 4, 1),
    "TP2, Ulysses 2 x ring 4, DP16": Sizes(2, 1, 2, 4),
}


def long_tailed(count: int) -> list[Sample]:
    """Log-normal lengths. A hard prompt has long answers throughout, so groups differ more than samples."""
    generator = np.random.default_rng(0)
    ids = np.random.default_rng(1).integers(0, 150_000, count + LONGEST, np.int32)
    samples = []
    for group in range(count // GROUP):
        prompt = int(min(20 + generator.lognormal(5, 0.8), LONGEST_PROMPT))
        lengths = generator.lognormal(generator.normal(8, 0.8), 0.6, GROUP).clip(1, LONGEST - LONGEST_PROMPT)
        for length in lengths:  # each starts at a place of its own in `ids`, so only prompts are alike
            samples.append(Sample(group, ids[group:][:prompt], ids[len(samples) :][: int(length)]))
    return samples


def rank_flops(layout: Layout) -> np.ndarray:
    """Of each ring rank. Ulysses ranks split a ring rank's heads, so they have equal work."""
    flops = np.full(layout.ring_size, layout.rows_per_rank * layout.ulysses_size * TOKEN_FLOPS)
    for query_rank, key_rank in np.ndindex(layout.ring_size, layout.ring_size):
        for blocks in layout.blocks(query_rank, key_rank):
            seen = (blocks.key_lengths + 1) / 2 if blocks.causal else blocks.key_lengths
            flops[query_rank] += (blocks.query_lengths * seen).sum() * PAIR_FLOPS
    return flops


def simulate(samples: list[Sample], sizes: Sizes) -> Waste:
    samples = with_sharing(samples)
    plan = sizes.planner().plan(samples)
    real, computed, slowest, mean = 0, 0, np.zeros(len(plan)), np.zeros(len(plan))
    for replica, batches in enumerate(plan):
        for batch in batches:
            stream = build_stream([samples[index] for index in batch], remove_padding=True)
            layout = Layout(stream.lengths, stream.parents, sizes.ring, sizes.ulysses, sizes.tp)
            flops = rank_flops(layout)
            real, computed = real + stream.num_real, computed + layout.rows_per_rank * sizes.cp
            slowest[replica] += flops.max()  # ranks wait for each other in every micro-batch
            mean[replica] += flops.mean()
    prompts = [len(next(group).prompt) - 1 for _, group in groupby(samples, lambda sample: sample.group)]
    distinct = sum(prompts) + sum(len(sample.response) for sample in samples)
    multiple = 2 * sizes.tp * sizes.cp
    padded = sum(-(-sample.length // multiple) * multiple for sample in samples)
    busiest = slowest.max() / slowest.mean(), (slowest / mean).max()
    return Waste(real / computed, distinct / computed, distinct / padded, *busiest)


def planning_seconds(planner: Planner, samples: list[Sample]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        planner.plan(with_sharing(samples))
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def controller_bytes(samples: list[Sample], planner: Planner) -> float:
    """The peak for each response token, with its id and three log-probs, through weighting and planning."""
    tracemalloc.start()
    held = [
        Sample(sample.group, sample.prompt, sample.response.copy()).with_targets(
            advantage=1.0,
            **{name: np.zeros(len(sample.response), np.float32) for name in ("sampler", "old", "ref")},
        )
        for sample in samples
    ]
    planner.plan(with_sharing(weighted(held, token_level=True)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / sum(len(sample.response) for sample in samples)


def main() -> None:
    samples, tenfold = long_tailed(SAMPLES), long_tailed(10 * SAMPLES)
    lengths = [sample.length for sample in samples]
    print(f"Lengths: median {np.median(lengths):.0f}, mean {np.mean(lengths):.0f}, longest {max(lengths)}.\n")
    rows = []
    for name, sizes in LAYOUTS.items():
        planner = sizes.planner()
        seconds = " / ".join(f"{planning_seconds(planner, batch):.2f}" for batch in (samples, tenfold))
        waste = simulate(samples, sizes)
        steps = (samples[start : start + STEP] for start in range(0, SAMPLES, STEP))
        in_steps = np.mean([simulate(step, sizes).busiest_replica for step in steps])
        rows.append(
            {
                "Layout": name,
                "Useful": f"{waste.useful:.2%}",
                "Distinct": f"{waste.distinct:.2%}",
                "Distinct, if padded apart": f"{waste.distinct_if_padded:.2%}",
                "Busiest DP rank": f"{waste.busiest_replica - 1:+.2%}",
                f"The same, in steps of {STEP}": f"{in_steps - 1:+.2%}",
                "Busiest CP rank": f"{waste.busiest_ring_rank - 1:+.2%}",
                "Planning, s: 1x / 10x": seconds,
            }
        )
    print_table(rows)
    print(f"The controller's peak: {controller_bytes(samples, planner):.1f} bytes a response token.\n")


if __name__ == "__main__":
    main()
