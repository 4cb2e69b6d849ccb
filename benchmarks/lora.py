"""Full training against LoRA, with TRL and PEFT beside them: python -m benchmarks.lora [--device cuda]

The three take turns at the `plain` workload of benchmarks/throughput.py, and each ends with a checkpoint.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch
from transformers import AutoTokenizer

from benchmarks.tables import describe_machine, print_table
from benchmarks.throughput import TRL_CPU_MICRO_BATCH, TRL_ENVIRONMENT, share_one_device, trainer_process
from benchmarks.workloads import MODEL, WORKLOADS, Iteration, Trial
from mindspeed_rl_port.devices.matmul import multiplying_dtype
from mindspeed_rl_port.run.quiet import quiet_libraries

FULL, LORA, TRL = "Full training", "LoRA", "TRL with PEFT"
TARGETS = {"Update, s": 1 / 1.3, "Peak GiB": 0.6, "Sync, MB": 1 / 20, "Checkpoint, MB": 1 / 20}


def measure(args: argparse.Namespace) -> dict[str, dict[str, float]]:
    workload = replace(WORKLOADS["plain"], prompts=args.prompts)
    rows = workload.rows(AutoTokenizer.from_pretrained(args.model), 1 + args.iterations)
    dtype = str(multiplying_dtype(torch.bfloat16, torch.device(args.device))).removeprefix("torch.")
    trl = {
        "dtype": dtype,
        "micro_batch": TRL_CPU_MICRO_BATCH["grpo"] if args.device == "cpu" else sys.maxsize,
    }
    sides = {
        FULL: ("benchmarks.with_ours", {}, {}),
        LORA: ("benchmarks.with_ours", {"lora_rank": args.rank}, {}),
        TRL: ("benchmarks.with_trl", {"lora_rank": args.rank, **trl}, TRL_ENVIRONMENT),
    }
    if args.without_trl:
        del sides[TRL]
    with tempfile.TemporaryDirectory() as root:
        with ExitStack() as stack:
            trainers = {}
            for name, (module, options, environment) in sides.items():
                (folder := Path(root, name)).mkdir()
                trial = Trial(workload, rows, args.model, args.device, folder, saves=not args.without_saving)
                trainers[name] = stack.enter_context(trainer_process(module, trial, options, environment))
            rounds = [{name: next(trainers[name]) for name in sides} for _ in range(1 + args.iterations)]
        assert len({each.answer_tokens for turn in rounds for each in turn.values()}) == 1, "unequal work"
        return {name: _figures([turn[name] for turn in rounds[1:]], Path(root, name)) for name in sides}


def _figures(iterations: list[Iteration], folder: Path) -> dict[str, float]:
    saved = [file for top in folder.rglob("checkpoint*") for file in top.rglob("*") if file.is_file()]
    return {
        "Iteration, s": median(each.whole for each in iterations),
        "Generate, s": median(each.generate for each in iterations),
        "Update, s": median(each.whole - each.generate - each.sync for each in iterations),
        "Peak GiB": iterations[-1].peak_gib,
        "Sync, MB": iterations[-1].sync_bytes / 1e6,
        "Checkpoint, MB": sum(file.stat().st_size for file in set(saved)) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--model", default=MODEL, help="a dense model's folder or hub id")
    parser.add_argument("--rank", type=int, default=8, help="of an adapter on every linear layer")
    parser.add_argument("--prompts", type=int, default=WORKLOADS["plain"].prompts)
    parser.add_argument("--iterations", type=int, default=3, help="after one to warm up")
    parser.add_argument("--without-trl", action="store_true", help="which leaves time for more iterations")
    parser.add_argument("--without-saving", action="store_true", help="for a large model")
    args = parser.parse_args()
    if min(args.rank, args.prompts, args.iterations) < 1:
        parser.error("--rank, --prompts and --iterations must be 1 or more")
    share_one_device()
    quiet_libraries()
    libraries = f"TRL {version('trl')}, PEFT {version('peft')}"
    print(f"{describe_machine(args.device)}. {args.model} at rank {args.rank}. {libraries}.\n")
    results = measure(args)
    results["LoRA, of full training"] = {
        key: full and results[LORA][key] / full for key, full in results[FULL].items()
    }
    results["Target, at most"] = dict.fromkeys(results[FULL], 0.0) | TARGETS
    shown = {name: {key: f"{v:.4g}" if v else "" for key, v in row.items()} for name, row in results.items()}
    print_table([{"": name} | row for name, row in shown.items()])


if __name__ == "__main__":
    main()
