"""Offloading and swapping free memory, and change no bit of the result."""

import json
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.devices import memory
from mindspeed_rl_port.engine import offload
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.loops.launch import train
from mindspeed_rl_port.rollout.builtin import sampler
from tests.support.recorded_run import policy_folder, read_rows, run_config
from tests.support.tiny import TIMEOUT_S, Probe, actor_source, assert_matches, make_config, model_folder

OFFLOAD = {f"offload_train_{part}": True for part in offload.PARTS}
SWAP = {"swap_optimizer": True, "swap_attention": True}
OVERLAP = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}


def resident(engine):
    """Bytes on the device, found without the code under test."""
    weights = [weight for chunk in engine.chunks for weight in chunk.parameters()]
    adams = [link.optimizer for link in engine.optimizer.chained_optimizers]
    parts = {
        "param": weights,
        "grad": [weight.main_grad for weight in weights if hasattr(weight, "main_grad")],
        "optimizer": [
            *(weight.main_param for weight in weights if getattr(weight, "main_param", None) is not None),
            *(state[name] for a in adams for state in a.state.values() for name in ("exp_avg", "exp_avg_sq")),
        ],
    }
    return {
        part: sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})
        for part, tensors in parts.items()
    }


class Watcher(Probe):
    """Logs what is on the device after each call."""

    def __init__(self, config, sources, *others):
        offload.SWAP_ELEMENTS = 3000  # several slices, even of a tiny model
        super().__init__(config, sources, *others)
        self._role = next(iter(sources))
        self._log = f"{config.run.save}/../{self._role}.jsonl"
        self._engine = self.offloaders[self._role].engine

    def _note(self, call, **more):
        if dist.get_rank() == 0:
            with open(self._log, "a") as log:
                print(json.dumps({"call": call, **resident(self._engine), **more}), file=log)

    def generate(self, *args):
        progress = super().generate(*args)
        self._note("generate")
        return progress

    def backward(self, *args):
        with patch.object(memory, "_from_host", wraps=memory._from_host) as fetch:
            terms = super().backward(*args)
        self._note("backward", fetched=fetch.call_count)
        return terms

    def step(self, *args):
        norm = super().step(*args)
        self._note("step")
        return norm

    def close(self):
        self.apply(self._role, lambda engine: self._note("apply"))
        super().close()


def trained(folder, generate=(), stage="ray_grpo", run=(), sections=(), **layout):
    settings = {"sampling_config": {"max_tokens": 6}, **dict(generate)}
    config = run_config(
        folder,
        stage,
        run={"train_iters": 2, **dict(run)},
        rl={"mini_batch_size": 2},
        sections={"generate_config": settings, **dict(sections)},
        **layout,
    )
    with ForkedCluster(TIMEOUT_S) as cluster:
        train(config, cluster, Watcher)
    (file,) = (folder / "run" / "hf").glob("*.safetensors")
    norms = [row["actor/grad_norm"] for row in read_rows(folder / "run" / "metrics.jsonl")]
    assert min(norms) > 0
    return norms, file.read_bytes()


def calls(folder, call, role="actor"):
    return [row for row in read_rows(folder / f"{role}.jsonl") if row["call"] == call]


@pytest.mark.parametrize(
    ("family", "run", "layout"),
    [
        ("qwen3", {"hidden_dropout": 0.1}, {}),
        ("qwen3_moe", {"bf16": True, "ddp_bucket_size": 2000, **OVERLAP}, {"dp": 2, "ep": 2}),
    ],
    ids=["fp32-dropout", "bf16-ep2-overlap"],
)
def test_offload_and_swap_leave_training_bit_identical(tmp_path, family, run, layout):
    plain, off, swap = (tmp_path / name for name in ("plain", "offload", "swap"))
    layout = {"model": policy_folder(family=family), **layout}
    expected = trained(plain, run=run, **layout)
    assert trained(off, OFFLOAD, run=run, **layout) == expected
    trained(swap, run=run | SWAP | {"train_iters": 1}, **layout)  # and through a checkpoint
    assert trained(swap, run=run | SWAP, **layout) == expected

    (whole,) = calls(plain, "apply")
    assert min(whole[part] for part in offload.PARTS) > 0
    assert calls(off, "apply") == [whole]
    assert calls(swap, "apply") == [whole | {"optimizer": 0}] * 2  # as while it saves and restores
    assert calls(plain, "generate")[-1] == whole | {"call": "generate"}
    assert {row[part] for row in calls(off, "generate") for part in offload.PARTS} == {0}
    assert {row["optimizer"] for call in ("generate", "backward", "step") for row in calls(swap, call)} == {0}
    assert calls(swap, "backward")[0]["fetched"] > 0 == calls(plain, "backward")[0]["fetched"]


def test_a_critic_in_its_own_layout_clears_the_actors_device(tmp_path):
    layout = {"stage": "ray_ppo", "dp": 2, "sections": {"critic_config": {"tensor_model_parallel_size": 2}}}
    assert trained(tmp_path / "offload", OFFLOAD, **layout) == trained(tmp_path / "plain", **layout)
    assert {row[part] for row in calls(tmp_path / "offload", "step", "critic") for part in offload.PARTS} == {
        0
    }
    assert calls(tmp_path / "plain", "step", "critic")[0]["optimizer"] > 0


def test_gradients_match_transformers_with_everything_off_the_device():
    sections = {"generate_config": OFFLOAD}
    assert_matches(model_folder(), tp=2, sp=True, cp=2, sections=sections, **SWAP)


def test_offloading_keeps_views_and_values():
    base = torch.arange(12.0)
    view, host_copy = base[4:].view(2, 4).T, memory.HostCopy(base.device)
    host_copy.move_to_host([view, base])
    assert base.untyped_storage().nbytes() == 0
    host_copy.move_to_device([base, view])
    base += 1
    assert view[:, 0].tolist() == [5, 6, 7, 8]


class Cramped(Probe):
    def __init__(self, *args):
        sampler.room_bytes = lambda place: 1000
        super().__init__(*args)


def test_a_replica_that_cannot_fit_is_refused_naming_vllm():
    config = make_config(model_folder())
    with ForkedCluster(TIMEOUT_S) as cluster, pytest.raises(UserError, match="backend=vllm"):
        start_roles(config, {"actor": actor_source(config)}, cluster, Cramped)
