"""Tiny runs that use everything a checkpoint must hold, and what two such runs must agree on."""

import os
import signal
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.errors import Stopped
from mindspeed_rl_port.loops.launch import train
from mindspeed_rl_port.storage.checkpoints import find_checkpoint
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.weights.torch_dist import ShardedFiles
from tests.support.recorded_run import QUESTIONS, read_rows, run_config, write_rows
from tests.support.tiny import TIMEOUT_S, Probe, model_folder

ROWS = [
    {"question": question, "answer": "1", "chosen": question[::-1], "rejected": "no"}
    for question in QUESTIONS
]
KL = {"init_kl_coef": 0.1, "kl_ctrl_type": "adaptive", "kl_horizon": 10}
ALGORITHMS = {
    "ray_grpo": {**KL, "epochs": 2, "mini_batch_size": 2, "shuffle_mini_batch": True},
    "ray_dapo": {
        "filter_groups_enable": True,
        "filter_groups_max_batches": 4,
        "n_samples_per_prompt": 2,
        "verifier_function": ["tests.support.user_functions:parity"],
    },
    "ray_ppo": {**KL, "use_kl_in_reward": True, "critic_warmup": 1},
    "dpo": {},
    "sft": {},
}


def resumable_config(folder, stage="sft", run=None, rl=None, **others):
    """Batches of four from six shuffled rows, so that an iteration ends inside an epoch."""
    folder.mkdir(exist_ok=True)
    rows = ROWS if stage == "dpo" else [{"question": row["question"], "answer": "1"} for row in ROWS]
    settings = {
        "valid_data_path": write_rows(folder / "valid.jsonl", rows[:2]),
        "train_iters": 3,
        "global_batch_size": 4,
        "no_shuffle": False,
        "lr_decay_style": "cosine",
        "lr_warmup_fraction": 0.1,
    }
    return run_config(
        folder, stage, rows, run=settings | (run or {}), rl=ALGORITHMS[stage] | (rl or {}), **others
    )


def stale_config(folder, stage="ray_grpo", run=None, rl=None, **others):
    """Few stop tokens, so that responses outlast several steps of the sampler."""
    others = {"model": model_folder("qwen3", eos_token_id=[2, 3, 4, 5]), **others}
    run, rl = {"train_iters": 4, "eval_interval": 2} | (run or {}), {"max_staleness": 2} | (rl or {})
    return resumable_config(folder, stage, run, rl, sampling={"max_tokens": 150}, **others)


def run(config, worker=Probe):
    with ForkedCluster(TIMEOUT_S) as cluster:
        train(config, cluster, worker)


def run_until(config, iteration, number=signal.SIGTERM):
    """Signals this process as the iteration ends."""

    def log(monitor, done, metrics):
        if done == iteration:
            os.kill(os.getpid(), number)

    with patch.object(Monitor, "log", log), pytest.raises(Stopped):
        run(config)


def iterations(save):
    return [int(path.name.removeprefix("iter_")) for path in sorted((save / "checkpoints").iterdir())]


def weights(save, role="actor"):
    files = ShardedFiles(find_checkpoint(save).path / role)
    return {name: files.read(name, ()) for name in files.shapes}


def outcome(save):
    """The bits of the weights, the samples in their order, and the metrics other than timings."""
    tensors = {f"hf {name}": t for name, t in load_file(save / "hf" / "model.safetensors").items()}
    for role in find_checkpoint(save).state["optimizer_steps"]:
        tensors |= {f"{role} {name}": tensor for name, tensor in weights(save, role).items()}
    return {
        "metrics": [
            {
                name: value
                for name, value in row.items()
                if not name.startswith(("timing/", "idle/")) and not name.endswith("_tps")
            }
            for row in read_rows(save / "metrics.jsonl")
        ],
        "rollouts": {path.name: path.read_text() for path in save.glob("rollouts/*")},
        **{name: tensor.float().numpy().tobytes() for name, tensor in tensors.items()},
    }


def differing(first, second):
    first, second = outcome(first), outcome(second)
    return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))
