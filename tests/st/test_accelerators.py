"""On real devices: `make test-gpu` or `make test-npu`. Cases that need more devices than there are skip."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.commands.train import train
from mindspeed_rl_port.devices.select import PLATFORMS
from mindspeed_rl_port.verify.compare import compare, ragged_batch
from mindspeed_rl_port.verify.probe import ProbeWorker
from simulator.vendors.ascend import SCHEMAS
from tests.device_cases import (
    ASCEND_FUSIONS,
    LAYOUTS,
    LOSS,
    TRANSFORMER_ENGINE,
    batch,
    host_transfers,
    start_actor,
)
from tests.recorded_run import Recording, run_config
from tests.st.test_offload import OFFLOAD, SWAP
from tests.tiny import GROUPS, VOCAB, actor_source, make_config, model_folder

SETUPS = [
    pytest.param(("cuda", {"transformer_impl": "local"}), marks=pytest.mark.gpu, id="cuda"),
    pytest.param(("cuda", TRANSFORMER_ENGINE), marks=pytest.mark.gpu, id="cuda with Transformer Engine"),
    pytest.param(("npu", {}), marks=pytest.mark.npu, id="npu"),
    pytest.param(("npu", ASCEND_FUSIONS), marks=pytest.mark.npu, id="npu with fusions"),
]
# Vendors' kernels want sizes that the smallest test models lack.
SIZES = {
    "qwen3_moe": {"head_dim": 32, "moe_intermediate_size": 64},
    "deepseek_v3": {
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 32,
        "v_head_dim": 32,
        "moe_intermediate_size": 64,
    },
}


def need(kind):
    if reason := PLATFORMS[kind].why_absent():
        pytest.skip(f"needs a {kind} device, but {reason}")


@pytest.fixture(params=SETUPS)
def configure(request):
    kind, keys = request.param
    need(kind)
    if keys == TRANSFORMER_ENGINE and not find_spec("transformer_engine"):
        pytest.skip("Transformer Engine is not installed")

    def config_for(family, model=None, run=None, **layout):
        sizes = {"hidden_size": 128, "intermediate_size": 256, **SIZES.get(family, {}), **(model or {})}
        run = {"device": kind, "bf16": True, **(run or {})}
        config = make_config(model_folder(family, **sizes), run=run, **layout, **keys)
        if config.actor.num_ranks > torch.get_device_module(kind).device_count():
            pytest.skip(f"needs {config.actor.num_ranks} devices")
        return config

    return config_for


def cluster_for(config):
    return Cluster(config.actor.device, in_process=False)


@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_match_transformers(configure, name, bf16):
    family, layout = LAYOUTS[name]
    # In bf16, rounding flips near-tied routing choices. With every expert chosen there are none.
    every_expert = {
        "qwen3_moe": {"num_experts_per_tok": 4},
        "deepseek_v3": {"num_experts_per_tok": 8, "topk_group": 2},
    }
    config = configure(family, every_expert.get(family) if bf16 else None, {"bf16": bf16}, **layout)
    with cluster_for(config) as cluster:
        checks = compare(config, actor_source(config), ragged_batch(GROUPS, VOCAB), cluster)
    assert not [check for check in checks if not check.passed]


@pytest.mark.parametrize("layout", [{}, {"cp": 2}], ids=["one rank", "ring"])
def test_deterministic_runs_are_bit_identical(configure, layout):
    config = configure("qwen3_moe", run={"npu_deterministic": True}, **layout)
    runs = []
    for _ in range(2):
        with cluster_for(config) as cluster:
            actor = start_actor(config, cluster)
            for _ in range(3):
                actor.update(batch(), LOSS, lr=1e-2)
            runs.append(actor.group.call_all("weights", "actor")[0])
    np.testing.assert_equal(*runs)


@pytest.mark.parametrize("backend", ["builtin", "vllm"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_an_offloaded_run_resumes_and_its_sampler_follows(configure, tmp_path, family, backend):
    if backend == "vllm" and not find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    base = configure(family, {"head_dim": 64} | ({"num_experts_per_tok": 4} if family == "qwen3_moe" else {}))
    generate = {"backend": backend, "sampling_config": {"max_tokens": 8}, **OFFLOAD}
    for iterations in (2, 4):
        run = {"device": base.actor.device, "bf16": True, "train_iters": iterations, **SWAP}
        config = run_config(
            tmp_path, "ray_grpo", model=base.actor.load, run=run, sections={"generate_config": generate}
        )
        with cluster_for(config) as cluster:
            train(config, cluster)
    errors = [row["rollout/logprob_error"] for row in Recording(tmp_path).metrics.values()]
    assert len(errors) == 4 and max(errors) < 1.05


def test_a_deeper_model_waits_for_the_device_no_more_often(configure):
    counts = []
    for layers in (1, 3):
        config = configure("qwen3", {"num_hidden_layers": layers})
        with cluster_for(config) as cluster:
            counts.append(host_transfers(config, cluster, ProbeWorker))
    assert counts[0] and counts[0] == counts[1]


def reserved_around_release(engine):
    module = torch.get_device_module(engine.device.place)
    torch.empty(1 << 30, dtype=torch.uint8, device=engine.device.place)
    before = module.memory_reserved()
    engine.device.release_memory()
    return before - module.memory_reserved()


def test_release_memory_gives_cached_blocks_back(configure):
    config = configure("llama")
    with cluster_for(config) as cluster:
        (freed,) = start_actor(config, cluster).group.call_all("apply", "actor", reserved_around_release)
    assert freed >= 1 << 29


@pytest.mark.npu
@pytest.mark.parametrize("name", SCHEMAS)
def test_the_stand_ins_have_the_installed_schemas(name):
    need("npu")
    installed = getattr(torch.ops.npu, name).default._schema
    assert installed.is_backward_compatible_with(torch._C.parse_schema(f"npu::{name}{SCHEMAS[name]}"))
