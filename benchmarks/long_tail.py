"""Stale samples against fresh ones, with a few long answers: python -m benchmarks.long_tail [--device cuda]

Responses are cut at scripted lengths, which follow from each sample's seed, so every run gets the same ones.
The part `shared` counts the sampler's work at staleness 0 and 2. The part `separate` gives the sampler and
the trainer a device each, and measures how long they are idle.
"""

import argparse
import json
import os
import tempfile
from collections import Counter
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np

from benchmarks import varied_reward
from benchmarks.tables import describe_machine, print_table
from benchmarks.workloads import LEARNING_RATE, MODEL
from mindspeed_rl_port import controller
from mindspeed_rl_port.agents import policy
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout.builtin.batch import RunningBatch
from mindspeed_rl_port.rollout.turns import Request
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.storage.files import read_objects
from mindspeed_rl_port.tracking.monitor import Monitor
from simulator.tiny import model_folder

MEDIAN, SIGMA, LONGEST = 64, 1.0, 1024


class _Measured(Exception):
    """Ends the run ahead of its final checkpoint."""


def scripted_request(*fields) -> Request:
    request = Request(*fields)
    drawn = np.random.default_rng([request.seed, 1]).lognormal(np.log(MEDIAN), SIGMA)
    return replace(request, max_tokens=int(np.clip(round(drawn), 1, LONGEST)))


def configure(args, folder, train_iters, **rl):
    rows = [{"prompt": f"Story {n}:", "answer": "0"} for n in range(args.prompts * train_iters)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return config_from_dict(
        {
            "megatron_training": {
                "stage": "ray_grpo",
                "device": args.device,
                "load": args.model,
                "save": str(folder / "run"),
                "data_path": str(folder / "rows.jsonl"),
                "prompt_type": "empty",
                "global_batch_size": args.prompts,
                "train_iters": train_iters,
                "lr": LEARNING_RATE,
            },
            "rl_config": {
                "n_samples_per_prompt": args.samples,
                "max_prompt_length": 16,
                "init_kl_coef": 0,
                "verifier_function": f"{varied_reward.__file__}:reward",
                "verifier_parallel": 1,
                "log_rollouts": "all",
                "actor_resource": {"num_npus": 1},
                **rl,
            },
            "generate_config": {
                "backend": "builtin",
                "max_num_seqs": (args.staleness + 1) * args.prompts * args.samples,  # a row for each
                "sampling_config": {"max_tokens": LONGEST, "ignore_eos": True, "seed": args.seed},
            },
        }
    )


def train(args, unused_iterations=0, **rl):
    """Each iteration's metrics, and every trained row."""
    metrics = []

    def record(monitor, iteration, figures):
        metrics.append(figures)
        if iteration == args.iterations:
            raise _Measured

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        stack.enter_context(patch.object(policy, "Request", scripted_request))
        with patch.object(Monitor, "log", record), suppress(_Measured):
            controller.run("train", configure(args, folder, args.iterations + unused_iterations, **rl))
        return metrics, [
            row for log in sorted(folder.glob("run/rollouts/iter_*")) for row in read_objects(log)
        ]


def train_and_count(args, **rl):
    """The only rank is in this process, so its sampler's passes can be counted."""
    counts, choose, prefill = Counter(), RunningBatch._choose, RunningBatch._prefill

    def counted_choose(batch, *others):
        counts["steps"] += 1
        choose(batch, *others)

    def counted_prefill(batch):
        counts.update(passes=1, prefilled=(tokens := prefill(batch)))
        return tokens

    with patch.multiple(RunningBatch, _choose=counted_choose, _prefill=counted_prefill):
        return *train(args, **rl), counts


def measure_shared(args):
    table, lengths, steps = [], [], []
    for staleness in (0, args.staleness):
        rl = {"max_staleness": staleness} | ({"groups_in_flight": args.in_flight} if staleness else {})
        metrics, rows, counts = train_and_count(args, **rl)
        lengths.append(sorted(len(row["response_ids"]) for row in rows))
        tokens = sum(lengths[-1])
        prompts = sum({row["position"]: len(row["prompt_ids"]) for row in rows}.values())
        steps.append(counts["steps"] / tokens)
        quantiles = np.quantile(lengths[-1], [0.1, 0.5, 0.9, 1], method="nearest")
        table.append(
            {
                "Staleness": staleness,
                "Decoding steps": counts["steps"],
                "For each trained token": f"{steps[-1]:.4f}",
                "Prefill passes": counts["passes"],
                "Trained tokens": tokens,
                "Tokens computed again": counts["prefilled"] - prompts,
                "Trained tokens a second": f"{tokens / sum(each['timing/all'] for each in metrics):.1f}",
                "Lengths: 10%, median, 90%, longest": ", ".join(map(str, quantiles)),
            }
        )
    print_table(table)
    print(f"Stale samples take {steps[0] / steps[1]:.2f} times fewer decoding steps for each trained token.")
    print(f"The trained lengths are {'the same' if lengths[0] == lengths[1] else 'NOT the same'} in both.\n")


def measure_separate(args):
    """The start of a longer run, since the sampler has nothing to do in a run's last iterations."""
    rl = {"max_staleness": args.staleness, "rollout_resource": {"num_npus": 1}, **args.trainer}
    rl["groups_in_flight"] = args.in_flight or (args.staleness + 1) * args.prompts
    with patch.dict(os.environ, {"OMP_NUM_THREADS": "1"} if args.device == "cpu" else {}):
        metrics, _ = train(args, unused_iterations=args.staleness + 1, **rl)

    def row(name, iterations):
        seconds = [each["timing/all"] for each in iterations]
        tokens = sum(each["response_length/mean"] * each["train/samples"] for each in iterations)
        idle = {side: [each[f"idle/{side}"] for each in iterations] for side in ("sampler", "trainer")}
        return {
            "Iterations": name,
            "Seconds": f"{sum(seconds):.1f}",
            **{f"Idle, {side}": f"{fmean(shares, seconds):.1%}" for side, shares in idle.items()},
            "Trained tokens a second": f"{tokens / sum(seconds):.1f}",
        }

    print(f"A device each, with {rl}.\n")
    each_alone = [row(number, [each]) for number, each in enumerate(metrics, 1)]
    print_table([*each_alone, row("All", metrics), row("All but the first", metrics[1:])])


PARTS = {"shared": (measure_shared, 2), "separate": (measure_separate, 4)}  # with the usual staleness

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tiny", action="store_true", help="a tiny random model, which takes the same steps")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--samples", type=int, default=4, help="of a prompt")
    parser.add_argument("--iterations", type=int, default=8)
    parser.add_argument("--staleness", type=int, help="unset: 2 on shared devices, and 4 on separate ones")
    parser.add_argument("--in-flight", type=int, help="groups. Unset: two batches, or the most if separate")
    parser.add_argument(
        "--trainer",
        type=json.loads,
        default={"init_kl_coef": 0.01, "mini_batch_size": 2},
        help="keys of rl_config that balance the sides of `separate`, as in '{\"epochs\": 2}'",
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.iterations < 2 or (args.staleness is not None and args.staleness < 1):
        parser.error("--iterations must be 2 or more, and --staleness 1 or more")
    quiet_libraries()
    if args.tiny:
        args.model = str(model_folder(max_position_embeddings=2 * LONGEST))
    print(f"{describe_machine(args.device)}.")
    print(f"{args.iterations} iterations of {args.prompts} prompts x {args.samples} samples.\n")
    try:
        for part in args.parts:
            measure, staleness = PARTS[part]
            measure(argparse.Namespace(**vars(args) | {"staleness": args.staleness or staleness}))
    except UserError as error:
        parser.error(str(error))
