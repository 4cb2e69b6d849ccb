"""On real devices, with Ray, vLLM or a kernel library. A case skips where its library is not installed."""

from importlib.util import find_spec

import pytest

from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.devices.select import visible_devices
from tests.hardware.cases import (
    CUDA,
    DELTA_BATCH,
    FUSED_NPU,
    OFFLOAD,
    SWAP,
    Setup,
    assert_matches_transformers,
    trained,
)
from tests.hardware.cluster import LocalCluster, Pool
from tests.hardware.workers import WithLinearAttention
from tests.support.device_cases import LAYOUTS, TRANSFORMER_ENGINE

WITH_TRANSFORMER_ENGINE = pytest.param(("cuda", TRANSFORMER_ENGINE), marks=pytest.mark.gpu, id="cuda with TE")


def need_library(name):
    if not find_spec(name):
        pytest.skip(f"{name} is not installed")


@pytest.fixture(params=[CUDA, WITH_TRANSFORMER_ENGINE, FUSED_NPU])
def setup(request):
    found = Setup(*request.param)
    if found.keys == TRANSFORMER_ENGINE:
        need_library("transformer_engine")
    return found


@pytest.fixture(scope="module")
def pool():
    idle = Pool()
    yield idle
    idle.close()


@pytest.mark.parametrize("setup", [WITH_TRANSFORMER_ENGINE], indirect=True)
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("bf16", [True, False], ids=["bf16", "fp32"])
def test_layouts_with_transformer_engine(setup, pool, record_property, name, bf16):
    config = setup.layout_config(name, bf16)
    assert_matches_transformers(config, LocalCluster(config, pool), record_property)


@pytest.mark.parametrize("setup", [CUDA, FUSED_NPU], indirect=True)
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_on_ray(setup, record_property, name):
    need_library("ray")
    config = setup.layout_config(name, bf16=True)
    if config.actor.layout.num_ranks > visible_devices(setup.kind):
        pytest.skip(f"needs {config.actor.layout.num_ranks} devices")
    assert_matches_transformers(config, Cluster(setup.kind, in_process=False), record_property)


@pytest.mark.parametrize("setup", [CUDA, FUSED_NPU], indirect=True)
def test_flash_linear_attention_matches_transformers(setup, pool, record_property):
    need_library("fla")
    config = Setup(setup.kind, setup.keys | {"fused_kernels": True}).delta_config(bf16=True)
    cluster = LocalCluster(config, pool)
    assert_matches_transformers(config, cluster, record_property, WithLinearAttention, samples=DELTA_BATCH)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_an_offloaded_run_resumes_and_vllm_follows(setup, record_property, tmp_path, family):
    need_library("vllm")
    for iterations in (2, 4):
        run, generate = SWAP | {"train_iters": iterations}, OFFLOAD | {"backend": "vllm"}
        config = setup.run_config(tmp_path, family, run, generate)
        errors = [row["rollout/logprob_error"] for row in trained(config, LocalCluster(config), tmp_path)]
    record_property("rollout/logprob_error", f"{max(errors):.4f}")
    assert len(errors) == 4 and max(errors) < 1.05


@pytest.mark.parametrize("setup", [CUDA, FUSED_NPU], indirect=True)
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *(
            pytest.param(family, {}, id=family)
            for family in ("qwen3", "qwen3_moe", "qwen3_5_moe_text", "deepseek_v3", "gpt_oss")
        ),
        pytest.param("qwen3", {"lora_target_modules": "all-linear"}, id="adapters"),
        pytest.param("qwen3_moe", {"lora_target_modules": "all-linear"}, id="experts' adapters"),
        pytest.param("qwen3_moe", {"rl": {"routing_replay": True}}, id="replayed routes"),
        pytest.param("qwen3", {"rl": {"max_staleness": 2}}, id="stale samples"),
    ],
)
def test_vllms_graphs_follow_the_weights(setup, record_property, tmp_path, family, keys):
    need_library("vllm")
    generate = {"backend": "vllm", "enforce_eager": False, "max_num_seqs": 16}
    config = setup.run_config(tmp_path, family, {"train_iters": 6}, generate, **keys)
    metrics = trained(config, LocalCluster(config), tmp_path)
    error = max(row["rollout/logprob_error"] for row in metrics if row.get("staleness/ratio", 0) < 1)
    drift = metrics[-1]["actor/kl_loss"]
    record_property("rollout/logprob_error", f"{error:.4f}, with a KL of {drift:.3f} from the first weights")
    assert error < 1.05 and drift > 0.01  # so that the first weights would not pass


@pytest.mark.parametrize("setup", [WITH_TRANSFORMER_ENGINE], indirect=True)
def test_a_run_with_transformer_engine_resumes_exactly(setup, pool, tmp_path):
    for name, iterations in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        run = SWAP | {"train_iters": iterations, "npu_deterministic": True}
        config = setup.run_config(tmp_path / name, "qwen3_moe", run, OFFLOAD)
        trained(config, LocalCluster(config, pool), tmp_path / name)
    whole, resumed = (tmp_path / name / "run/hf/model.safetensors" for name in ("whole", "resumed"))
    is_identical = whole.read_bytes() == resumed.read_bytes()
    assert is_identical
