"""Workers that go wrong in a chosen way, on their last rank."""

import os
import resource
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from mindspeed_rl_port.weights import block_writing
from tests.support.tiny import Probe


class NeverSteps(Probe):
    def step(self, role, lr):
        return 1.0


class Faulty(Probe):
    """A file beside the run folder, named `<fault>-<iteration>`, sets off that fault."""

    def __init__(self, config, *others):
        super().__init__(config, *others)
        self._orders, self._iteration = Path(config.run.save).parent, 0
        self._rollouts = 0  # that have ended in this iteration

    def begin_iteration(self, iteration):
        super().begin_iteration(iteration)
        self._iteration, self._rollouts = iteration, 0

    def backward(self, role, *args):
        if self._due("die") or self._due("die always"):
            # A save has its own fault, which may kill this rank as it waits. The order must outlive that.
            wait_until(lambda: not list(self._orders.glob("run/checkpoints/.*")))
            (self._orders / f"die-{self._iteration}").unlink(missing_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if self._due("abort"):
            os.write(2, b"NCCL WARN cannot bind NVLS memory\n")
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        if self._due("hang"):
            wait_for_nothing()
        if self._due("allocate"):
            torch.empty(2**60, dtype=torch.uint8)
        if not self._due("nan"):
            return super().backward(role, *args)
        hook = self.engines[role].shards[-1].tensor.register_hook(lambda grad: grad * torch.nan)
        try:
            return super().backward(role, *args)
        finally:
            hook.remove()

    def generate(self, *args):
        if self._due("signal", once=True):
            os.kill(int((self._orders / "pid").read_text()), signal.SIGTERM)
        if self._rollouts == 1 and self._due("signal evaluating", once=True):
            os.kill(int((self._orders / "pid").read_text()), signal.SIGUSR1)
        return super().generate(*args)

    def end_round(self):
        self._rollouts += 1
        super().end_round()

    def save(self, role, folder, *args):
        if self._due("fill"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # writes past that fail
        if self._due("die saving", once=True):
            block_writing._write_block = lambda *_: die_once_written(folder / "__0_0.distcp")
        return super().save(role, folder, *args)

    def _due(self, fault, once=False):
        order = self._orders / f"{fault}-{self._iteration}"
        due = dist.get_rank() == dist.get_world_size() - 1 and order.exists()
        if due and once:
            order.unlink()
        return due


def wait_for_nothing():
    time.sleep(600)


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def die_once_written(file):
    wait_until(lambda: file.exists() and file.stat().st_size)
    os.kill(os.getpid(), signal.SIGKILL)
