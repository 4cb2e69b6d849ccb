"""Checkpoints that are written while training goes on, to a disk that is as slow as each test needs."""

import os
import signal
import threading
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist

from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.errors import RunError, Stopped
from mindspeed_rl_port.loops.launch import train
from mindspeed_rl_port.storage.checkpoints import list_checkpoints
from mindspeed_rl_port.weights import block_writing
from simulator.cluster import SimulatedCluster
from tests.support.faulty_workers import Faulty, wait_until
from tests.support.recorded_run import read_rows
from tests.support.resumable import iterations, resumable_config, run
from tests.support.tiny import TIMEOUT_S

slow = pytest.mark.slow
KEYS = {"save_interval": 1, "keep_checkpoints": 3, "eval_iters": 0}


class SlowDisk(Worker):
    """The last rank writes nothing until the next step has changed the state, or the run waits for it."""

    def __init__(self, config, *others):
        super().__init__(config, *others)
        self._run, self._may_write = Path(config.run.save), threading.Event()
        self._is_slow, write = dist.get_rank() == dist.get_world_size() - 1, block_writing._write_block
        if self._is_slow:
            block_writing._write_block = lambda *args: self._may_write.wait() and write(*args)

    def save(self, role, *args):
        if role == "actor":
            self._may_write.clear()
        return super().save(role, *args)

    def step(self, role, lr):
        norm = super().step(role, lr)
        if role == "actor" and self._is_slow:
            with self._run.with_name("published").open("a") as seen:
                print([checkpoint.iteration for checkpoint in list_checkpoints(self._run)[0]], file=seen)
            self._may_write.set()
        return norm

    def finish_saving(self):
        self._may_write.set()
        super().finish_saving()


def tensor_files(folder):
    return {
        file.relative_to(folder): file.read_bytes() for file in folder.glob("run/checkpoints/*/*/*.distcp")
    }


@pytest.mark.parametrize(
    ("kind", "stage", "keys", "layout"),
    [
        ("cpu", "sft", {}, {"dp": 2}),
        pytest.param("cpu", "sft", {"no_save_optim": True}, {"dp": 1}, marks=slow),
        pytest.param("cpu", "sft", {"swap_optimizer": True, "bf16": True}, {"dp": 1}, marks=slow),
        pytest.param("cpu", "ray_ppo", {"use_distributed_optimizer": True}, {"dp": 2}, marks=slow),
        pytest.param("cuda", "ray_grpo", {"swap_optimizer": True, "bf16": True}, {"dp": 2}, marks=slow),
    ],
)
def test_the_next_step_changes_nothing_that_is_being_written(tmp_path, kind, stage, keys, layout):
    for name, worker in (("behind", SlowDisk), ("at once", Worker)):
        own = KEYS | keys | {"async_save": name == "behind", "device": kind}
        rl = {"critic_warmup": 0} if stage == "ray_ppo" else {"epochs": 1, "mini_batch_size": 4}
        config = resumable_config(tmp_path / name, stage, own, None if stage == "sft" else rl, **layout)
        if kind == "cpu":
            run(config, worker)
        else:
            with SimulatedCluster(kind, TIMEOUT_S) as cluster:
                train(config, cluster, worker)
    behind, at_once = tensor_files(tmp_path / "behind"), tensor_files(tmp_path / "at once")
    assert len(set(at_once.values())) == 3 * layout["dp"] * len(config.trained_roles)
    assert behind == at_once
    assert (tmp_path / "behind/published").read_text().splitlines() == ["[]", "[]", "[1]"]


@slow
def test_the_only_kept_checkpoint_stays_until_the_next_is_whole(tmp_path):
    run(resumable_config(tmp_path, run=KEYS | {"keep_checkpoints": 1, "train_iters": 4}, dp=2), SlowDisk)
    assert (tmp_path / "published").read_text().splitlines() == ["[]", "[]", "[1]", "[2]"]
    assert iterations(tmp_path / "run") == [4]


class Interrupted(SlowDisk, Faulty):
    """Iteration 2 goes wrong while the checkpoint of iteration 1 is still to be written."""

    def backward(self, role, *args):
        if self._due("stop"):
            os.kill(int((self._orders / "pid").read_text()), signal.SIGTERM)
        if self._due("allocate"):
            threading.Timer(0.3, self._may_write.set).start()
        return super().backward(role, *args)

    def step(self, role, lr):
        return Faulty.step(self, role, lr)


@pytest.mark.parametrize(
    ("fault", "error", "saved"), [("stop", Stopped, [1, 2]), ("allocate", RunError, [1])]
)
def test_a_run_that_ends_early_waits_for_the_write(tmp_path, fault, error, saved):
    (tmp_path / "pid").write_text(str(os.getpid()))
    (tmp_path / f"{fault}-2").touch()
    with pytest.raises(error, match=r"SIGTERM|Out of memory in phase update"):
        run(resumable_config(tmp_path, run=KEYS), Interrupted)
    assert iterations(tmp_path / "run") == saved


class SeesItsFailure(Faulty):
    def begin_iteration(self, iteration):
        super().begin_iteration(iteration)
        if iteration > 4:
            wait_until(lambda: list(self._orders.glob("run/checkpoints/.*/actor/0.failed")))
            time.sleep(0.3)  # for the controller's thread to look


def test_a_failed_write_ends_the_run_before_the_next_save_is_due(tmp_path):
    (tmp_path / "fill-4").touch()
    with pytest.raises(RunError, match=r"^Cannot save iteration 4: Rank 0 cannot write.*too large"):
        run(resumable_config(tmp_path, run=KEYS | {"save_interval": 4, "train_iters": 8}), SeesItsFailure)
    assert read_rows(tmp_path / "run/metrics.jsonl")[-1]["iteration"] < 8
    assert iterations(tmp_path / "run") == []


class ShortOfMemory(Worker):
    def save(self, role, folder, *args):
        with patch.object(block_writing, "free_host_bytes", return_value=1000):
            lacked = super().save(role, folder, *args)
        assert (folder / "0.written").exists()
        return lacked


def test_a_host_without_room_for_the_copy_writes_at_once_and_says_so(tmp_path, capsys):
    run(resumable_config(tmp_path, run=KEYS | {"train_iters": 1}), ShortOfMemory)
    assert "too little free memory for a copy of the actor" in capsys.readouterr().out
    assert iterations(tmp_path / "run") == [1]
