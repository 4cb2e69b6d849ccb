"""Whole iterations in this trainer and in TRL, side by side: python -m benchmarks.throughput [--device cuda]

Each trainer has a process of its own. They take turns, an iteration each, so both meet the same noise.
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks.limit import Rates, least_seconds, measure_rates
from benchmarks.tables import describe_machine, print_table
from benchmarks.workloads import MODEL, WORKLOADS, Iteration, Trial, Workload
from mindspeed_rl_port.devices.host import fit_threads_to_quota
from mindspeed_rl_port.devices.matmul import multiplying_dtype
from mindspeed_rl_port.devices.select import choose_device
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.run.quiet import quiet_libraries

# Without the first two, malloc gives each large tensor's pages back to the kernel. Our side gets none.
TRL_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "16000000000",
    "GOMP_SPINCOUNT": "10000",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}
TRL_CPU_MICRO_BATCH = {"grpo": 4, "dpo": 1}  # samples, and pairs. An accelerator takes the whole batch


def _serve(module: str, trial: Trial, options: dict, pipe: Connection) -> None:
    def report(iteration: Iteration) -> None:
        pipe.send(iteration)
        pipe.recv()

    quiet_libraries()
    with open(os.devnull, "w") as sys.stdout:
        importlib.import_module(module).run(trial, report, **options)


@contextmanager
def trainer_process(
    module: str, trial: Trial, options: dict, environment: dict
) -> Iterator[Iterator[Iteration]]:
    """The trainer's iterations. Its process runs only while one is being waited for."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_serve, args=(module, trial, options, theirs)
    )

    def iterations() -> Iterator[Iteration]:
        with patch.dict(os.environ, environment):
            process.start()
        theirs.close()
        while True:
            yield ours.recv()
            ours.send("go on")

    try:
        yield iterations()
        ours.send("finish")
    except BaseException:
        if process.pid:
            process.kill()
        raise
    finally:
        if process.pid:
            process.join()


def measure(name: str, args: argparse.Namespace) -> tuple[list[Iteration], list[Iteration], list[Rates]]:
    """Ours, TRL's and the device's rates, in each round after the first."""
    workload, model = WORKLOADS[name], AutoConfig.from_pretrained(args.model)
    rows = workload.rows(AutoTokenizer.from_pretrained(args.model), 1 + args.iterations)
    usual = TRL_CPU_MICRO_BATCH[workload.algorithm] if args.device == "cpu" else sys.maxsize
    options = {"dtype": args.trl_dtype, "micro_batch": args.trl_micro_batch or usual}
    fastest = multiplying_dtype(torch.bfloat16, torch.device(args.device))
    rounds = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trial = Trial(workload, rows, args.model, args.device, folder)
        ours = stack.enter_context(trainer_process("benchmarks.with_ours", trial, {}, {}))
        trl = stack.enter_context(trainer_process("benchmarks.with_trl", trial, options, TRL_ENVIRONMENT))
        for number in range(1 + args.iterations):
            our, rates, their = next(ours), measure_rates(model, args.device, fastest), next(trl)
            wanted = workload.turns * sum(workload.answers)
            assert our.answer_tokens == their.answer_tokens == wanted, "the trainers did different work"
            rounds.append((our, their, rates))
            print(
                f"{name} {number or 'warm-up'}: {our.whole:.3g} s, TRL {their.whole:.3g} s", file=sys.stderr
            )
    return tuple(map(list, zip(*rounds[1:], strict=True)))


def _phases(iterations: list[Iteration]) -> dict[str, str]:
    wholes = [iteration.whole for iteration in iterations]
    return {
        "Iteration, s": f"{median(wholes):.3g} ({min(wholes):.3g}-{max(wholes):.3g})",
        "Generate or reference": f"{median(i.generate for i in iterations):.3g}",
        "Update": f"{median(i.whole - i.generate - i.sync for i in iterations):.3g}",
        "Weight sync": f"{median(i.sync for i in iterations):.2g}",
        "Peak GiB": f"{iterations[-1].peak_gib:.1f}",
    }


def _summary(
    workload: Workload, ours: list[Iteration], trl: list[Iteration], rates: list[Rates], model: str
) -> dict:
    our, their = (median(iteration.whole for iteration in side) for side in (ours, trl))
    rate = Rates(*map(median, zip(*rates, strict=True)))
    limit = least_seconds(workload, AutoConfig.from_pretrained(model), rate)
    return {
        "Speed-up": f"{their / our:.2f}",
        "Memory, of TRL's": f"{ours[-1].peak_gib / trl[-1].peak_gib:.2f}",
        "Limit, s": f"{limit:.3g}",
        "Ours, of the limit": f"{our / limit:.2f}",
        "GFLOP/s": f"{rate.flops / 1e9:.0f}",
        "GB/s": f"{rate.bytes / 1e9:.0f}",
    }


def share_one_device() -> None:
    """TRL would use every device that it sees, and every core, whatever the container's quota."""
    for name in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"):
        os.environ[name] = os.environ.get(name, "0").partition(",")[0]
    fit_threads_to_quota()
    TRL_ENVIRONMENT["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--model", default=MODEL, help="a dense model's folder or hub id")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--iterations", type=int, default=3, help="after one to warm up")
    parser.add_argument("--trl-dtype", choices=["bfloat16", "float32"], help="default: the device's faster")
    parser.add_argument("--trl-micro-batch", type=int)
    args = parser.parse_args()
    if args.iterations < 1:
        parser.error("--iterations must be 1 or more")
    try:
        choose_device(args.device)
    except UserError as error:
        parser.error(str(error))
    fastest = multiplying_dtype(torch.bfloat16, torch.device(args.device))
    args.trl_dtype = args.trl_dtype or str(fastest).removeprefix("torch.")
    return args


def main() -> None:
    share_one_device()
    args, summary, phases = _parse(), [], []
    quiet_libraries()
    print(f"{describe_machine(args.device)}. {args.model}. TRL {version('trl')} in {args.trl_dtype}.\n")
    try:
        for name in args.workloads:
            ours, trl, rates = measure(name, args)
            summary.append({"Workload": name} | _summary(WORKLOADS[name], ours, trl, rates, args.model))
            for trainer, side in (("ours", ours), ("TRL", trl)):
                phases.append({"Workload": name, "Trainer": trainer} | _phases(side))
    finally:  # a workload that fails does not lose the earlier ones
        for table in filter(None, (summary, phases)):
            print_table(table)


if __name__ == "__main__":
    main()
