"""Tiny runs with separate samplers, and samplers that go wrong in a chosen way."""

import os
import re
import signal
import time
from collections import Counter
from pathlib import Path

from mindspeed_rl_port.rollout.builtin.batch import RunningBatch
from mindspeed_rl_port.rollout.separate import builtin
from mindspeed_rl_port.rollout.separate.worker import SamplerWorker
from tests.support.recorded_run import read_rows, run_config
from tests.support.tiny import model_folder

FEW_STOPS = [2, 3, 4]  # so that responses outlast an update


def separate_config(folder, samplers=2, run=None, rl=None, **others):
    pool = {"rollout_resource": {"num_npus": samplers}} if samplers else {}
    return run_config(
        folder,
        "ray_grpo",
        model=model_folder("qwen3", eos_token_id=FEW_STOPS),
        run={"train_iters": 4, "global_batch_size": 2} | (run or {}),
        rl={"max_staleness": 2, "init_kl_coef": 0, **pool} | (rl or {}),
        sampling={"max_tokens": 100},
        **others,
    )


def started_processes(log):
    """The id of each process that has written to this log, oldest first."""
    text = log.read_text() if log.exists() else ""
    return [int(pid) for pid in re.findall(r"(?m)^--- msrl: started .* process (\d+),", text)]


def assert_each_prompt_trained_once(config):
    """And within the bound on staleness. Returns how many tokens had each lag."""
    run, positions, lags = config.run, Counter(), Counter()
    for iteration in range(1, run.train_iters + 1):
        for row in read_rows(Path(run.save, "rollouts", f"iter_{iteration:07}.jsonl")):
            positions[row["position"]] += 1
            lags.update(iteration - 1 - version for version in row["versions"])
    expected = dict.fromkeys(range(run.train_iters * run.global_batch_size), config.rl.n_samples_per_prompt)
    assert positions == expected, set(positions.items()) ^ set(expected.items())
    assert 0 <= min(lags) <= max(lags) <= config.rl.max_staleness, lags
    return lags


class FaultySampler(SamplerWorker):
    """A file beside the run folder, named `<fault> <moment>`, sets off that fault in one sampler.

    With ` always` after that, it does so in every sampler.
    """

    def __init__(self, config, *others):
        self._orders, self._loads, self._tokens = Path(config.run.save).parent, 0, 0
        self._at("starting")
        super().__init__(config, *others)
        choose, pass_on = RunningBatch._choose, builtin._Pair.pass_on

        def choose_faultily(*args):
            self._tokens += 1
            if self._tokens == 30:
                self._at("decoding")
            choose(*args)

        def receive_faultily(pair, tensors):
            pass_on(pair, tensors[:3])
            if self._loads == 2:
                self._at("receiving")
            pass_on(pair, tensors[3:])

        RunningBatch._choose, builtin._Pair.pass_on = choose_faultily, receive_faultily

    def load(self, address):
        self._loads += 1
        self._at("connecting")
        super().load(address)

    def _at(self, moment):
        for order in self._orders.glob(f"* {moment}*"):
            try:
                order.name.endswith("always") or order.unlink()
            except FileNotFoundError:  # another sampler has taken it
                continue
            fault = order.name.split()[0]
            if fault == "signal":  # and then never answer
                os.kill(int((self._orders / "pid").read_text()), signal.SIGTERM)
            if fault == "raise":
                raise RuntimeError("the device fell off the bus")
            if fault == "hang":
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGKILL if fault == "die" else signal.SIGSTOP)


class RationedSampler(SamplerWorker):
    """It takes a decoding step for each byte of the file `allowed`, and adds a byte to `taken` for each."""

    def __init__(self, config, *others):
        super().__init__(config, *others)
        allowed, taken, step = (
            Path(config.run.save, "allowed"),
            Path(config.run.save, "taken"),
            RunningBatch.step,
        )

        def step_if_allowed(batch, assignments, stop_ids, steps):
            if taken.stat().st_size >= allowed.stat().st_size:
                time.sleep(0.01)
                return step(batch, assignments, stop_ids, 0)
            with taken.open("a") as file:
                file.write(".")
            return step(batch, assignments, stop_ids, steps)

        RunningBatch.step = step_if_allowed
