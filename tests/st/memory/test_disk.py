"""What a run takes of the disk, and what it says when there is too little."""

import json
import shutil
import sys

import pytest
import torch
import torch.distributed as dist

from mindspeed_rl_port.cluster.forked import ForkedGroup
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.errors import RunError, write_failure
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.disk import disk_needs
from mindspeed_rl_port.storage.checkpoints import find_checkpoint
from mindspeed_rl_port.weights.block_writing import BlockWrite, write_index
from mindspeed_rl_port.weights.torch_dist import Block
from tests.support.recorded_run import policy_folder
from tests.support.resumable import resumable_config, run

slow = pytest.mark.slow
WIDE = {"hidden_size": 256, "intermediate_size": 1024}


@pytest.mark.parametrize(
    ("stage", "model", "keys"),
    [
        ("sft", {"family": "qwen2", "tie_word_embeddings": True, **WIDE}, {}),
        pytest.param("sft", {}, {}, marks=slow),  # so small that headers are much of it
        pytest.param("sft", WIDE, {"bf16": True, "no_save_optim": True}, marks=slow),
        pytest.param("sft", {"family": "qwen3_moe", "moe_intermediate_size": 256, **WIDE}, {}, marks=slow),
        pytest.param("ray_ppo", WIDE, {}, marks=slow),
        pytest.param("sft", WIDE, {"lora_target_modules": "all-linear", "lora_r": 64}, marks=slow),
    ],
)
def test_the_estimate_is_what_a_run_writes(tmp_path, stage, model, keys):
    model = policy_folder(**model)
    rl = {"critic_warmup": 0} if stage == "ray_ppo" else {}
    config = resumable_config(tmp_path, stage, {"train_iters": 1, "eval_iters": 0, **keys}, rl, model=model)
    run(config)
    shape = shape_of(json.loads((model / "config.json").read_text()))
    needs = disk_needs(config, dict.fromkeys(config.roles, shape))
    checkpoint = find_checkpoint(tmp_path / "run").size
    export = sum(file.stat().st_size for name in ("hf", "adapter") for file in tmp_path.glob(f"run/{name}/*"))
    print(f"checkpoint: {needs.checkpoint:.0f} planned, {checkpoint}. export: {needs.export:.0f}, {export}")
    assert needs.checkpoint == pytest.approx(checkpoint, rel=0.01)
    assert needs.export == pytest.approx(export, rel=0.01, abs=4096)
    assert needs.peak == needs.checkpoint + needs.export


class NoWorkers(Exception):
    pass


@pytest.mark.parametrize(
    ("checkpoints", "warning"),
    [(0.9, "Not even the next checkpoint fits"), (2.9, "The checkpoints may not fit"), (3.1, None)],
)
def test_start_up_warns_before_the_workers_if_the_checkpoints_cannot_fit(
    tmp_path, monkeypatch, capsys, checkpoints, warning
):
    def start(*_, **__):
        raise NoWorkers

    weights = (policy_folder(**WIDE) / "model.safetensors").stat().st_size
    usage = shutil.disk_usage(tmp_path)._replace(free=checkpoints * 3 * weights)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr("mindspeed_rl_port.cluster.launch.Cluster.start", start)
    with pytest.raises(NoWorkers):
        run(resumable_config(tmp_path, run={"train_iters": 9}, model=policy_folder(**WIDE)))
    out = capsys.readouterr().out
    assert warning in out if warning else "on the disk" not in out


class Writer:
    def __init__(self, rank, world_size, init_method):
        dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)

    def failure(self, folder, size):
        try:
            block = Block(f"of rank {dist.get_rank()}", (size,), (0,), torch.ones(size))
            BlockWrite([block], folder, background=True).wait()
        except RunError as error:
            return str(error)

    def close(self):
        dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_named_whichever_write_meets_it(tmp_path):
    cases = [("__1_0.distcp", size) for size in (1, 3000, 10**6)]
    cases += [(name, 1) for name in ("__0_0.distcp", ".metadata.tmp", "common.pt", "metadata.json")]
    with ForkedGroup(Writer, 2) as group:
        for number, (name, size) in enumerate(cases):
            (folder := tmp_path / str(number)).mkdir()
            (folder / name).symlink_to("/dev/full")
            if not (failure := next(filter(None, group.call_all("failure", folder, size)), None)):
                with pytest.raises(OSError) as caught:
                    write_index(folder, 2)
                failure = write_failure(caught.value)
            assert "the disk is full" in failure, (name, size)


def test_a_full_disk_behind_any_other_error_is_named(monkeypatch, capsys):
    def fail(_):
        try:
            raise OSError(28, "No space left on device")
        except OSError:
            raise RuntimeError("unexpected pos 704 vs 598") from None

    monkeypatch.setattr("mindspeed_rl_port.commands.plan.run", fail)
    assert main(["plan", "--config-name", "grpo_qwen25_7b_A3"]) == 1
    assert "the disk is full" in capsys.readouterr().err
