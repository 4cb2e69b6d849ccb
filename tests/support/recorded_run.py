"""Runs the real trainer on forked ranks, and keeps each optimizer step's gradients and weights."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch.distributed as dist

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.loops.launch import train
from mindspeed_rl_port.verify.probe import ProbeWorker
from mindspeed_rl_port.weights.stream import stream_tensors
from simulator.cluster import SimulatedCluster
from tests.support.tiny import TIMEOUT_S, make_config, model_folder

STOPS = list(range(2, 16))  # so that a random model's responses end at many lengths
QUESTIONS = ["a", "why not?", "2+2", "the longest of the prompts", "hm", "go on"]
# Steps large enough to clip ratios. A large epsilon keeps Adam from blowing rounding up into whole steps.
OPTIMIZER = {"lr": 0.02, "adam_eps": 1e-2, "lr_decay_style": "constant"}
LAYOUTS = {"tp2-sp-cp2": {"tp": 2, "sp": True, "cp": 2}, "pp2-dp2": {"pp": 2, "dp": 2}}


class RecordingWorker(ProbeWorker):
    def __init__(self, config, *others, **named):
        super().__init__(config, *others, **named)
        self._records = Path(config.run.save).parent

    def step(self, role, lr):
        record = {"gradients": self.gradients(role), "before": self.weights(role)}
        norm = super().step(role, lr)
        shards = self.engines[role].trained_shards
        copies = stream_tensors(shards, self.device.place, choose_sender=max)
        record["last copies"] = {name: tensor.cpu().numpy().copy() for name, tensor in copies}
        record["after"] = self.weights(role)
        if dist.get_rank() == 0:
            number = len(list(self._records.glob(f"{role}-*.pickle")))
            (self._records / f"{role}-{number:03}.pickle").write_bytes(pickle.dumps(record))
        return norm


@dataclass
class Recording:
    folder: Path

    def steps(self, role):
        steps = [pickle.loads(path.read_bytes()) for path in sorted(self.folder.glob(f"{role}-*.pickle"))]
        for step in steps:  # the copies of a replicated weight must never drift apart
            for name, weight in step["after"].items():
                assert np.array_equal(weight, step["last copies"][name]), name
        return steps

    @property
    def metrics(self):
        return {row["iteration"]: row for row in read_rows(self.folder / "run" / "metrics.jsonl")}

    def rollouts(self, iteration):
        return read_rows(self.folder / "run" / "rollouts" / f"iter_{iteration:07}.jsonl")


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def policy_folder(seed=0, family="qwen3", **changes):
    return model_folder(family, seed, eos_token_id=STOPS, **changes)


def run_config(folder, stage, rows=None, model=None, run=None, rl=None, sampling=None, **others):
    """Every iteration takes all the rows, in order, unless `run` says otherwise."""
    folder.mkdir(exist_ok=True)
    rows = rows or [{"question": question, "answer": "1"} for question in QUESTIONS[:4]]
    settings = {
        "save": str(folder / "run"),
        "data_path": write_rows(folder / "train.jsonl", rows),
        "prompt_type": "empty",
        "global_batch_size": len(rows),
        "no_shuffle": True,
        "train_iters": 1,
    }
    on_policy = {
        "n_samples_per_prompt": 3,
        "verifier_function": ["tests.support.user_functions:checksum"],
        "verifier_parallel": 1,
        "log_rollouts": "all",
    }
    return make_config(
        model or policy_folder(),
        stage,
        run=settings | OPTIMIZER | (run or {}),
        rl={"use_tensorboard": False} | (on_policy if stage.startswith("ray_") else {}) | (rl or {}),
        sampling={"max_tokens": 10} | (sampling or {}),
        **others,
    )


def record(config):
    kind = config.run.device
    with (
        SimulatedCluster(kind, TIMEOUT_S) if kind in ("cuda", "npu") else ForkedCluster(TIMEOUT_S) as cluster
    ):
        train(config, cluster, RecordingWorker)
    return Recording(Path(config.run.save).parent)
