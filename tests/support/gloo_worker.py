"""A worker with a process group and no model, for tests of the cluster."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from mindspeed_rl_port.errors import UserError


class Worker:
    def __init__(self, rank, world_size, init_method, closed_in=None, refuse_on=None):
        self.rank, self.init_method, self.closed_in = rank, init_method, closed_in
        dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=world_size)
        dist.barrier()
        if rank == refuse_on:
            raise UserError("no such model")

    def total(self, value):
        tensor = torch.tensor(value)
        dist.all_reduce(tensor)
        return self.rank, tensor

    def place(self):
        return {
            "pid": os.getpid(),
            "threads": torch.get_num_threads(),
            "init_method": self.init_method,
            "cwd": os.getcwd(),
            "env": dict(os.environ),
        }

    def fail(self, rank, error):
        """One rank raises, or dies if there is no error, while the others wait for it."""
        if self.rank != rank:
            dist.barrier()
        elif error is None:
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            raise error

    def sleep(self, seconds):
        time.sleep(seconds)

    def close(self):
        dist.destroy_process_group()
        if self.closed_in:
            Path(self.closed_in, str(self.rank)).touch()
