"""The resident memory of a long tiny GRPO run in one process, with evaluation, checkpoints and every log.

python -m benchmarks.run_memory [--iterations 300]
"""

import argparse
import contextlib
import ctypes
import io
import sys
import tempfile
from pathlib import Path
from statistics import median
from unittest.mock import patch

import psutil

from mindspeed_rl_port.loops import launch as train
from mindspeed_rl_port.tracking.monitor import Monitor
from tests.support.resumable import resumable_config

MOST_GROWTH_MIB = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--iterations", type=int, default=300)
    count = parser.parse_args().iterations
    mebibytes, log = [], Monitor.log

    def measure(*args):
        log(*args)
        # glibc keeps freed memory, in steps of several MiB that would hide a leak or pass for one.
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        mebibytes.append(psutil.Process().memory_info().rss / 2**20)

    with tempfile.TemporaryDirectory() as folder, patch.object(Monitor, "log", measure):
        keys = {"train_iters": count, "save_interval": 10, "eval_interval": 10, "lr": 1e-3}
        with contextlib.redirect_stdout(io.StringIO()):
            train.run(resumable_config(Path(folder), "ray_grpo", keys, {"use_tensorboard": True}))
    step = count // 6
    sixths = [median(mebibytes[start + 1 : start + 1 + step]) for start in range(0, 6 * step, step)]
    for number, size in enumerate(sixths):
        print(f"iterations {number * step + 1}-{(number + 1) * step}: {size:.1f} MiB")
    growth = sixths[-1] - sixths[1]
    print(f"Growth after the first sixth: {growth:.1f} MiB")
    sys.exit(growth > MOST_GROWTH_MIB)


if __name__ == "__main__":
    main()
