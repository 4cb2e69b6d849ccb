"""The resident memory of a long tiny GRPO run in one process, with evaluation, checkpoints and every log.

python -m benchmarks.run_memory [--iterations 300]
"""

import argparse
import contextlib
import ctypes
import io
import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from unittest.mock import patch

import psutil

from benchmarks import varied_reward
from mindspeed_rl_port import controller
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.tracking.monitor import Monitor
from simulator.tiny import make_config, model_folder

MOST_GROWTH_MIB = 8
QUESTIONS = ["a", "why not?", "2+2", "the longest of the prompts", "hm", "go on"]


def long_run(folder, iterations):
    rows = [json.dumps({"question": question, "answer": "1"}) + "\n" for question in QUESTIONS]
    (folder / "train.jsonl").write_text("".join(rows))
    (folder / "valid.jsonl").write_text("".join(rows[:2]))
    run = {
        "save": str(folder / "run"),
        "data_path": str(folder / "train.jsonl"),
        "valid_data_path": str(folder / "valid.jsonl"),
        "prompt_type": "empty",
        "global_batch_size": 4,
        "train_iters": iterations,
        "save_interval": 10,
        "eval_interval": 10,
        "lr": 1e-3,
        "adam_eps": 1e-2,
    }
    rl = {
        "n_samples_per_prompt": 3,
        "verifier_function": [f"{varied_reward.__file__}:reward"],
        "verifier_parallel": 1,
        "init_kl_coef": 0.1,
        "kl_ctrl_type": "adaptive",
        "kl_horizon": 10,
        "epochs": 2,
        "mini_batch_size": 2,
        "shuffle_mini_batch": True,
        "log_rollouts": "all",
        "use_tensorboard": True,
    }
    model = model_folder("qwen3", eos_token_id=list(range(2, 16)))  # responses end at many lengths
    return make_config(model, "ray_grpo", run, rl, {"max_tokens": 10})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--iterations", type=int, default=300)
    count = parser.parse_args().iterations
    quiet_libraries()
    mebibytes, log = [], Monitor.log

    def measure(*args):
        log(*args)
        # glibc keeps freed memory, in steps of several MiB that would hide a leak or pass for one.
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        mebibytes.append(psutil.Process().memory_info().rss / 2**20)

    with tempfile.TemporaryDirectory() as folder, patch.object(Monitor, "log", measure):
        config = long_run(Path(folder), count)
        with contextlib.redirect_stdout(io.StringIO()):
            controller.run("train", config)
    step = count // 6
    sixths = [median(mebibytes[start + 1 : start + 1 + step]) for start in range(0, 6 * step, step)]
    for number, size in enumerate(sixths):
        print(f"iterations {number * step + 1}-{(number + 1) * step}: {size:.1f} MiB")
    growth = sixths[-1] - sixths[1]
    print(f"Growth after the first sixth: {growth:.1f} MiB")
    sys.exit(growth > MOST_GROWTH_MIB)


if __name__ == "__main__":
    main()
