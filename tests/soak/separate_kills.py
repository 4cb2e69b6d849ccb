"""SIGKILLs the controller, the trainer or a sampler of a run with stale samples, at random moments.

python -m tests.soak.separate_kills [--kills 30] [--seed 0]
"""

import argparse
import itertools
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import torch

from mindspeed_rl_port.cluster.forked import _start_server
from mindspeed_rl_port.run.quiet import quiet_libraries
from tests.soak.random_kills import launch, ranks
from tests.support.processes import survivors
from tests.support.recorded_run import Recording
from tests.support.resumable import run
from tests.support.separate import assert_each_prompt_trained_once, separate_config, started_processes

LOGS = {"trainer": "rank_*.log", "sampler": "sampler_*.log"}
VICTIMS = ("controller", *LOGS)
MOST_KILLS, ITERATIONS_A_KILL = 15, 2  # of one run
KEYS = {"save_interval": 2, "keep_checkpoints": 1, "max_restarts": 1000}
# The number of samplers, and the trainer's layout.
CASES = [(2, {"tp": 2}), (1, {"dp": 2, "use_distributed_optimizer": True})]


def logged_iterations(save):
    metrics = save / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def break_run(config, log, victims, iteration_s, rng):
    """Takes its victims off the list, for as long as the run lasts. Returns them."""
    save, driver, killed = Path(config.run.save), launch(config, log), []
    doomed = set()  # killing a process that is ending anyway would test nothing
    while victims and len(killed) < MOST_KILLS and driver.is_alive():
        before = logged_iterations(save)
        if rng.random() < 0.75:  # otherwise the kill may hit a start, or the recovery from the last kill
            while logged_iterations(save) <= before and driver.is_alive():
                before = min(before, logged_iterations(save))  # a restart goes back to a checkpoint
                time.sleep(0.01)
        driver.join(rng.uniform(0, iteration_s))
        alive = {rank.pid: rank for rank in ranks() if rank not in doomed}
        if not driver.is_alive():
            break
        if (victim := victims[-1]) == "controller":
            driver.kill()
            driver.join()
            driver = launch(config, log)  # at once, while the old ranks may still be writing
            assert not survivors(list(alive)), "these outlived their controller"
        elif pids := [
            pid
            for path in (save / "logs").glob(LOGS[victim])
            for pid in started_processes(path)
            if pid in alive
        ]:
            doomed.add(target := alive[rng.choice(pids)])
            with suppress(psutil.NoSuchProcess):
                target.kill()
        else:
            continue
        if victim != "sampler":
            doomed.update(alive.values())
        killed.append(victims.pop())
    driver.join()
    if driver.exitcode:
        sys.exit(f"The run failed:\n{log.read_text()}")
    return killed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    quiet_libraries()
    rng, victims = random.Random(args.seed), [VICTIMS[number % 3] for number in range(args.kills)]
    rng.shuffle(victims)
    _start_server(launch)  # with that module imported, a new rank has nothing left to import
    with tempfile.TemporaryDirectory(prefix="msrl-kills-") as root:
        run(separate_config(Path(root, "warm"), 1, {"train_iters": 3}))
        iteration_s = median(row["timing/all"] for row in Recording(Path(root, "warm")).metrics.values())
        os.environ["TMPDIR"] = tempfile.tempdir = root  # a killed controller leaves its temporary files
        for number, (samplers, layout) in enumerate(itertools.cycle(CASES)):
            if not victims:
                break
            folder = Path(root, f"broken{number}")
            length = {"train_iters": ITERATIONS_A_KILL * min(len(victims), MOST_KILLS) + 2}
            config = separate_config(folder, samplers, KEYS | length, **layout)
            killed = Counter(break_run(config, folder / "log", victims, iteration_s, rng))
            lags = dict(sorted(assert_each_prompt_trained_once(config).items()))
            assert not ranks()
            print(f"{samplers} sampler(s), {layout}: {dict(killed)}. Tokens by lag: {lags}", flush=True)
    print(f"After {args.kills} kills, no prompt was lost or trained twice, and no token lagged more than 2.")


if __name__ == "__main__":
    main()
