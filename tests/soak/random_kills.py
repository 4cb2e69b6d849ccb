"""SIGKILLs a run's controller or one of its ranks at random moments, and compares it with an unbroken run.

python -m tests.soak.random_kills [--kills 50] [--seed 0] [--stale]
"""

import argparse
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path

import psutil
import torch

from mindspeed_rl_port.run.quiet import quiet_libraries
from tests.support.resumable import differing, iterations, resumable_config, run, stale_config

CASES = [
    ("ray_grpo", {"dp": 2, "use_distributed_optimizer": True}),
    ("ray_ppo", {"tp": 2}),
    ("dpo", {"pp": 2}),
    ("ray_dapo", {"cp": 2}),
]
ITERATIONS = 6
KEYS = {"train_iters": ITERATIONS, "save_interval": 1, "keep_checkpoints": 1, "max_restarts": 1000}


def drive(config, log):
    # Ranks come from the parent's fork server, so that a launch imports nothing.
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    run(config)


def launch(config, log):
    driver = multiprocessing.get_context("fork").Process(target=drive, args=(config, log))
    driver.start()
    return driver


def ranks():
    return psutil.Process(forkserver._forkserver._forkserver_pid).children()


def break_run(config, log, most, iteration_s, rng):
    """Returns the kills, counted by victim and moment."""
    save, kills = Path(config.run.save), Counter()

    def drafts():
        return set(save.glob("checkpoints/.*"))

    driver, doomed = launch(config, log), set()  # killing a rank that is ending anyway would test nothing
    while kills.total() < most and driver.is_alive():
        old, pause = drafts(), rng.uniform(0, 2 * iteration_s)
        if rng.random() < 0.4:  # aim at the next save
            pause = iteration_s * 10 ** rng.uniform(-3, -0.5)  # its copy is brief, and its write is not
            while not drafts() - old and driver.is_alive():
                time.sleep(0.005)
        driver.join(pause)
        moment = "in a save" if drafts() - old else "elsewhere"
        if (alive := [rank for rank in ranks() if rank not in doomed]) and rng.random() < 0.6:
            doomed.update(alive)
            with suppress(psutil.NoSuchProcess):
                rng.choice(alive).kill()
                kills[f"rank {moment}"] += 1
        elif driver.is_alive():
            doomed.update(alive)
            driver.kill()
            driver.join()
            kills[f"controller {moment}"] += 1
            driver = launch(config, log)  # at once, while the old ranks may still be writing
    driver.join()
    if driver.exitcode:
        sys.exit(f"The run failed:\n{log.read_text()}")
    return kills


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stale", action="store_true", help="with max_staleness 2, on shared devices")
    args = parser.parse_args()
    make_config = stale_config if args.stale else resumable_config
    cases = [case for case in CASES if case[0].startswith("ray_") or not args.stale]
    torch.set_num_threads(1)
    quiet_libraries()
    rng, total = random.Random(args.seed), Counter()
    with tempfile.TemporaryDirectory(prefix="msrl-kills-") as root:
        run(resumable_config(Path(root, "warm"), run={"train_iters": 0}))  # starts the fork server
        os.environ["TMPDIR"] = tempfile.tempdir = root  # a killed controller leaves its temporary files
        for number, (stage, layout) in enumerate(itertools.cycle(cases)):
            if total.total() >= args.kills:
                break
            whole, broken = Path(root, f"whole{number}"), Path(root, f"broken{number}")
            start = time.monotonic()
            launch(make_config(whole, stage, KEYS, **layout), whole / "log").join()
            iteration_s = (time.monotonic() - start) / ITERATIONS
            most = min(args.kills - total.total(), -(-args.kills // len(cases)))
            config = make_config(broken, stage, KEYS, **layout)
            kills = break_run(config, broken / "log", most, iteration_s, rng)
            total += kills
            if found := differing(whole / "run", broken / "run"):
                sys.exit(f"{stage} differs from its unbroken run in {found}:\n{(broken / 'log').read_text()}")
            assert iterations(broken / "run")[-1] == ITERATIONS
            assert not ranks()
            print(f"{stage} {layout}: bit-identical after {dict(kills)}", flush=True)
    print(f"{total.total()} kills: {', '.join(f'{count} {kind}' for kind, count in sorted(total.items()))}")


if __name__ == "__main__":
    main()
