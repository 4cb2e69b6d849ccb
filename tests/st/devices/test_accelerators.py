"""On one real device, with no more than torch: `make test-gpu` or `test-npu`. The main cases come first."""

import os
from statistics import mean

import numpy as np
import pytest
import torch

from mindspeed_rl_port.devices.select import visible_devices
from mindspeed_rl_port.engine.role import start_roles
from simulator.vendors.ascend import SCHEMAS
from tests.hardware import speed
from tests.hardware.cases import (
    CUDA,
    DELTA_BATCH,
    FUSED_NPU,
    NPU,
    OFFLOAD,
    SWAP,
    Setup,
    assert_matches_transformers,
    need,
    trained,
)
from tests.hardware.cluster import LocalCluster, Pool
from tests.hardware.workers import Gauged
from tests.support.device_cases import LAYOUTS, LOSS, OVERLAP, AllFused, batch
from tests.support.tiny import actor_source

DETERMINISTIC = {"npu_deterministic": True}
FUSED_CUDA = {"transformer_impl": "local", "moe_grouped_gemm": True}
precisions = pytest.mark.parametrize("bf16", [True, False], ids=["bf16", "fp32"])


@pytest.fixture(params=[CUDA, NPU, FUSED_NPU])
def every_setup(request):
    return Setup(*request.param)


@pytest.fixture(params=[CUDA, FUSED_NPU])
def setup(request):
    return Setup(*request.param)


@pytest.fixture(scope="module")
def pool():
    idle = Pool()
    yield idle
    idle.close()


def start(config, cluster):
    return start_roles(config, {"actor": actor_source(config)}, cluster, Gauged)["actor"]


@precisions
def test_one_rank_matches_transformers(every_setup, pool, record_property, bf16):
    config = every_setup.layout_config("one rank", bf16)
    assert_matches_transformers(config, LocalCluster(config, pool), record_property)


@precisions
@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
def test_glm_with_replayed_routes_matches_transformers(setup, pool, record_property, family, bf16):
    builtin = {"generate_config": {"backend": "builtin", "sampling_config": {"max_tokens": 16}}}
    config = setup.config(family, {"bf16": bf16}, rl={"routing_replay": True}, sections=builtin)
    assert_matches_transformers(config, LocalCluster(config, pool), record_property)


@precisions
def test_qwen3_5_matches_transformers(setup, pool, record_property, bf16):
    builtin = {"generate_config": {"backend": "builtin", "sampling_config": {"max_tokens": 16}}}
    config = setup.config("qwen3_5_moe_text", {"bf16": bf16}, sections=builtin)
    assert_matches_transformers(config, LocalCluster(config, pool), record_property)


@pytest.mark.parametrize(
    ("bf16", "cp"), [(False, 1), (True, 1), (False, 2)], ids=["fp32", "bf16", "fp32, CP2"]
)
def test_the_plain_delta_kernel_matches_transformers(setup, pool, record_property, bf16, cp):
    config = Setup(setup.kind, setup.keys | {"fused_kernels": False}).delta_config(bf16, cp=cp)
    assert_matches_transformers(config, LocalCluster(config, pool), record_property, samples=DELTA_BATCH)


@precisions
@pytest.mark.parametrize(
    ("family", "layout"), [("qwen3_moe", {}), ("qwen3", {"tp": 2, "sp": True})], ids=["experts", "TP + SP"]
)
def test_adapters_match_transformers(setup, pool, record_property, family, layout, bf16):
    config = setup.config(family, {"bf16": bf16}, lora_target_modules="all-linear", lora_r=4, **layout)
    assert_matches_transformers(config, LocalCluster(config, pool), record_property)


@pytest.mark.gpu
@precisions
def test_every_fused_form_loads_and_matches_transformers(pool, record_property, bf16):
    config = Setup("cuda", FUSED_CUDA).config("qwen3_moe", {"bf16": bf16}, use_distributed_optimizer=True)
    assert_matches_transformers(config, LocalCluster(config, pool), record_property, AllFused)


@pytest.mark.gpu
def test_each_compiled_form_is_one_kernel(pool, record_property):
    """The simulator counts them so."""
    config = Setup("cuda", FUSED_CUDA).config("qwen3_moe")
    if os.environ.get("MSRL_SIMULATE"):
        pytest.skip("the simulator generates no code")
    with LocalCluster(config, pool) as cluster:
        (found,) = start(config, cluster).group.call_all("kernels_of_compiled_forms")
    record_property("kernels", ", ".join(f"{name} {len(kernels)}" for name, kernels in found))
    assert found and all(len(kernels) == 1 for _, kernels in found), found


def test_an_update_of_half_a_billion_weights(setup, pool, record_property, tmp_path):
    """Its speed is recorded, and not judged."""
    work = speed.workload(setup.kind)
    ours, plain, planned = speed.measure(setup.kind, setup.keys, work, tmp_path, pool)
    tokens = work.tokens * work.rows * speed.MICRO_BATCHES
    record_property(
        "workload",
        f"Qwen2.5-0.5B's shapes, {work.layers} of 24 layers, random weights, bf16, "
        f"{speed.MICRO_BATCHES} micro-batches of {work.rows} x {work.tokens} tokens",
    )
    for name, found in (("ours", ours), ("transformers", plain)):
        record_property(
            name,
            f"{found.seconds:.3f} s an update, {tokens / found.seconds:,.0f} tokens/s, peak "
            f"{found.peak / 2**30:.2f} GiB, loss {found.loss:.4f}, gradient norm {found.grad_norm:.4f}",
        )
    record_property("msrl plan", f"{planned / 2**30:.2f} GiB")
    assert ours.loss == pytest.approx(plain.loss, rel=1e-3)
    assert ours.grad_norm == pytest.approx(plain.grad_norm, rel=0.05)
    assert ours.peak == pytest.approx(planned, rel=0.1)


def test_a_tiny_model_learns(setup, pool, record_property, tmp_path):
    run = {"train_iters": 12, "lr": 2e-3, "adam_eps": 1e-8}
    rl = {"n_samples_per_prompt": 8, "verifier_function": ["tests.hardware.rewards:share_of_digits"]}
    config = setup.run_config(tmp_path, "qwen3", run, rl=rl)
    rewards = [row["grpo/score/mean"] for row in trained(config, LocalCluster(config, pool), tmp_path)]
    record_property("reward in each iteration", " ".join(f"{reward:.2f}" for reward in rewards))
    assert rewards[0] < 0.25 and mean(rewards[-3:]) > 0.6


def test_offloading_frees_the_device_and_changes_no_weight(setup, pool, record_property):
    held, weights = [], []
    for run, generate in (({}, {}), (SWAP, OFFLOAD)):
        sections = {
            "generate_config": {"backend": "builtin", "sampling_config": {"max_tokens": 8}, **generate}
        }
        config = setup.config("qwen3", DETERMINISTIC | run, sections=sections)
        with LocalCluster(config, pool) as cluster:
            actor = start(config, cluster)
            for _ in range(3):
                actor.update(batch(), LOSS, lr=1e-2)
                (training,) = actor.group.call_all("allocated")
                actor.group.call_all("sync_sampler")
            held.append((training, *actor.group.call_all("allocated")))
            weights += actor.group.call_all("weights", "actor")
    # The sampler's weights and the libraries' workspaces cancel out of these differences.
    (plain_training, plain_sampling), (training, sampling) = held
    count = sum(weight.size for weight in weights[0].values())
    freed = ((training - sampling) - (plain_training - plain_sampling)) / count
    record_property("bytes a weight freed for a rollout, besides the swapped optimizer's", f"{freed:.2f}")
    assert freed == pytest.approx(2 + 4, rel=0.1)  # the bf16 weights and the fp32 gradients
    np.testing.assert_equal(*weights)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3", {}), ("qwen3_moe", {"dp": 2, "ep": 2, **OVERLAP}), ("qwen3_5_moe_text", {})],
    ids=["one rank", "EP", "qwen3_5"],
)
def test_an_offloaded_run_resumes_exactly(setup, pool, record_property, tmp_path, family, layout):
    for name, iterations in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        run = DETERMINISTIC | SWAP | {"train_iters": iterations}
        config = setup.run_config(tmp_path / name, family, run, OFFLOAD, **layout)
        metrics = trained(config, LocalCluster(config, pool), tmp_path / name)
    worst = max(row["rollout/logprob_error"] for row in metrics)
    record_property("rollout/logprob_error", f"{worst:.4f}")
    assert len(metrics) == 2 and worst < 1.05 and all(row["actor/grad_norm"] > 0 for row in metrics)
    whole, resumed = (tmp_path / name / "run/hf/model.safetensors" for name in ("whole", "resumed"))
    is_identical = whole.read_bytes() == resumed.read_bytes()
    assert is_identical


@pytest.mark.parametrize("layout", [{}, {"cp": 2}], ids=["one rank", "ring"])
def test_deterministic_runs_are_bit_identical(setup, pool, layout):
    config, runs = setup.config("qwen3_moe", DETERMINISTIC, **layout), []
    for _ in range(2):
        with LocalCluster(config, pool) as cluster:
            actor = start(config, cluster)
            for _ in range(3):
                actor.update(batch(), LOSS, lr=1e-2)
            runs.append(actor.group.call_all("weights", "actor")[0])
    np.testing.assert_equal(*runs)


def test_release_memory_gives_cached_blocks_back(setup, pool):
    config = setup.config("llama")
    with LocalCluster(config, pool) as cluster:
        (freed,) = start(config, cluster).group.call_all("freed_by_release")
    assert freed >= 1 << 27


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "one rank"])
@precisions
def test_layouts_match_transformers(every_setup, pool, record_property, name, bf16):
    config = every_setup.layout_config(name, bf16)
    ranks = config.actor.layout.num_ranks
    shared = ranks > visible_devices(every_setup.kind)
    record_property(
        "ranks", f"{ranks} on one device, over gloo" if shared else f"{ranks}, each on its own device"
    )
    assert_matches_transformers(config, LocalCluster(config, pool), record_property)


@pytest.mark.npu
@pytest.mark.parametrize("name", SCHEMAS)
def test_the_stand_ins_have_the_installed_schemas(name):
    need("npu")
    installed = getattr(torch.ops.npu, name).default._schema
    assert installed.is_backward_compatible_with(torch._C.parse_schema(f"npu::{name}{SCHEMAS[name]}"))
