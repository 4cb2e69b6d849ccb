"""The simulated device catches the mistakes that a CPU hides."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from mindspeed_rl_port.devices import cpu
from mindspeed_rl_port.devices.kernel import Spans
from mindspeed_rl_port.devices.memory import HostCopy
from mindspeed_rl_port.engine import engine
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.models import layers
from mindspeed_rl_port.weights import stream
from simulator.cluster import SimulatedCluster
from simulator.launch import simulating
from simulator.ledger import DeviceError
from tests.support.device_cases import start_actor
from tests.support.paths import ROOT
from tests.support.simulated import (
    KINDS,
    Counted,
    FlashInFp32,
    match_transformers,
    simulated_config,
    waits_for_each_layer,
)
from tests.support.tiny import TIMEOUT_S

HOST = torch.device("cpu")


class OffsetsOnTheHost(FlashInFp32):
    def __init__(self, *args):
        offsets = Spans.offsets
        Spans.offsets = lambda spans, device: offsets(spans, HOST)
        super().__init__(*args)


class FrequenciesOnTheHost(Counted):
    def __init__(self, *args):
        super().__init__(*args)
        rotary = self.engines["actor"].chunks[0].rotary_pos_emb
        rotary.frequencies = rotary.frequencies.cpu()


@pytest.mark.parametrize(
    ("kind", "worker", "place"),
    [("cuda", OffsetsOnTheHost, "devices/cuda.py"), ("npu", FrequenciesOnTheHost, "models/rotary.py")],
)
def test_a_tensor_left_on_the_host_is_caught(kind, worker, place):
    with pytest.raises(RunError, match=f"mixes host and device tensors, at {place}"):
        match_transformers(simulated_config(kind), worker)


class BucketsOnTheHost(Counted):
    def __init__(self, *args):
        engine.stream_tensors = lambda shards, *others: stream.stream_tensors(shards, HOST)
        super().__init__(*args)


@pytest.mark.parametrize("kind", KINDS)
def test_a_host_tensor_in_a_collective_is_caught(kind):
    with SimulatedCluster(kind, TIMEOUT_S) as cluster:
        actor = start_actor(simulated_config(kind, dp=2), cluster, BucketsOnTheHost)
        with pytest.raises(RunError, match="CCL's broadcast is given a host tensor, at weights/stream"):
            actor.group.call_all("sync_sampler")


class WaitingInEachLayer(Counted):
    def __init__(self, *args):
        attend = layers.CoreAttention.forward

        def forward(module, query, *others, **named):
            assert query.isfinite().all()
            return attend(module, query, *others, **named)

        layers.CoreAttention.forward = forward
        super().__init__(*args)


@pytest.mark.parametrize("kind", KINDS)
def test_a_wait_in_each_layer_is_caught(kind):
    (line,) = waits_for_each_layer(kind, WaitingInEachLayer)
    assert line.startswith("devices/test_simulator.py")


class StartedEarly(Counted):
    def __init__(self, *args):
        torch.cuda.get_device_name()
        super().__init__(*args)


def test_cuda_started_before_its_variables_are_set_is_caught(monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    refusal = r"CUDA_DEVICE_MAX_CONNECTIONS.* after the cuda driver had started"
    with SimulatedCluster("cuda", TIMEOUT_S) as cluster, pytest.raises(RunError, match=refusal):
        start_actor(simulated_config("cuda", tp=2), cluster, StartedEarly)


def test_the_command_sets_the_variables_before_megatron_starts_the_driver(tmp_path):
    config = simulated_config("cuda", run={"npu_deterministic": True})
    (tmp_path / "run.yaml").write_text(config.to_yaml())
    (tmp_path / "rows.jsonl").write_text('{"question": "2+2", "answer": "4"}\n')
    keys = {
        "data_path": tmp_path / "rows.jsonl",
        "save": tmp_path / "out",
        "train_iters": 1,
        "global_batch_size": 1,
    }
    command = [sys.executable, ROOT / "cli" / "train_grpo.py"]
    command += ["--config-dir", tmp_path, "--config-name", "run", "rl_config.mini_batch_size=1"]
    command += ["rl_config.verifier_function=[tests.support.user_functions:checksum]"]
    command += [f"megatron_training.{key}={value}" for key, value in keys.items()]
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("NVIDIA_", "CUBLAS_"))
    }
    done = subprocess.run(command, env=inherited | simulating("cuda"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "1 cuda rank(s)" in done.stdout + done.stderr


def refusals(engine):
    place = engine.device.place
    offloaded = torch.ones(4, device=place)
    HostCopy(place).move_to_host([offloaded])
    attempts = {
        "an offloaded tensor": lambda: offloaded + 1,
        "fp64 sum": lambda: dist.all_reduce(torch.ones(2, dtype=torch.float64, device=place)),
        "int16 copy": lambda: dist.broadcast(torch.ones(2, dtype=torch.int16, device=place), 0),
        "strided sum": lambda: dist.all_reduce(torch.ones(4, device=place)[::2]),
        "a host scalar written": lambda: torch.zeros(()).add_(torch.ones((), device=place)),
        "a host scalar read": lambda: torch.ones(2, device=place) * torch.tensor(2.0),
    }
    refused = set()
    for name, attempt in attempts.items():
        try:
            attempt()
        except DeviceError:
            refused.add(name)
    return refused, cpu.patch_for_cpu.cache_info().currsize


@pytest.mark.parametrize(("kind", "lacking"), [("cuda", "int16 copy"), ("npu", "fp64 sum")])
def test_what_the_device_refuses_and_that_it_has_none_of_the_cpus_patches(kind, lacking):
    with SimulatedCluster(kind, TIMEOUT_S) as cluster:
        ((refused, cpu_patches),) = start_actor(simulated_config(kind), cluster).apply(refusals)
    assert refused == {"an offloaded tensor", "strided sum", "a host scalar written", lacking}
    assert cpu_patches == 0
