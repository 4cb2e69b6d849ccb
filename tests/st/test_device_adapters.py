"""The CUDA and Ascend adapters on CPU ranks, against stand-ins for the vendors' operators."""

from importlib.util import find_spec

import pytest

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.verify.compare import compare, ragged_batch
from tests.adapted_workers import AscendWorker, CpuBesideCudaLibraries, CudaWorker, SharpCudaWorker
from tests.device_cases import ASCEND_FUSIONS, LAYOUTS, TRANSFORMER_ENGINE, host_transfers, start_actor
from tests.tiny import GROUPS, TIMEOUT_S, VOCAB, Probe, actor_source, make_config, model_folder

pytestmark = pytest.mark.skipif(
    bool(find_spec("torch_npu") or find_spec("transformer_engine")), reason="the real operators are installed"
)
FLASH = {"flash forward", "flash backward"}
FUSION = {"npu_fusion_attention", "npu_fusion_attention_grad"}


class WatchedCluster(ForkedCluster):
    def start(self, *args, **kwargs):
        self.group = super().start(*args, **kwargs)
        return self.group


def vendor_calls(worker, family, **settings):
    """The operators that a run called, once it has matched transformers."""
    config = make_config(model_folder(family), **settings)
    with WatchedCluster(TIMEOUT_S) as cluster:
        checks = compare(config, actor_source(config), ragged_batch(GROUPS, VOCAB), cluster, worker)
        assert not [check for check in checks if not check.passed]
        return set().union(*cluster.group.call_all("vendor_calls"))


@pytest.mark.parametrize("name", LAYOUTS)
def test_flash_and_transformer_engine_match_transformers(name):
    family, layout = LAYOUTS[name]
    grouped = {"TE grouped GEMM"} if family in ("qwen3_moe", "deepseek_v3") else set()
    called = vendor_calls(SharpCudaWorker, family, **layout, **TRANSFORMER_ENGINE)
    assert called == {*FLASH, "TE norm", "TE linear", *grouped}


@pytest.mark.parametrize("name", LAYOUTS)
def test_ascend_kernels_match_transformers(name):
    family, layout = LAYOUTS[name]
    grouped = {"npu_grouped_matmul"} if family in ("qwen3_moe", "deepseek_v3") else set()
    called = vendor_calls(AscendWorker, family, **layout, **ASCEND_FUSIONS)
    assert called == {*FUSION, "npu_rms_norm", "npu_swiglu", "npu_rotary_mul", *grouped}


@pytest.mark.parametrize(
    ("worker", "bf16", "expected"),
    [
        (CudaWorker, True, FLASH),
        (CudaWorker, False, set()),  # the tiled kernel
        (AscendWorker, True, FUSION),
    ],
)
def test_each_precision_takes_its_kernel_and_nothing_is_fused_unasked(worker, bf16, expected):
    assert vendor_calls(worker, "qwen2", cp=2, run={"bf16": bf16}) == expected


def test_fused_swiglu_alone_serves_experts_with_no_tokens():
    called = vendor_calls(AscendWorker, "deepseek_v3", use_fused_swiglu=True, micro_batch_size=1)
    assert called == {*FUSION, "npu_swiglu"}


def test_a_cpu_run_takes_nothing_from_installed_cuda_libraries():
    assert vendor_calls(CpuBesideCudaLibraries, "qwen3_moe") == set()


def held_shards(engine):
    return {(shard.cut, shard.index, shard.tensor.shape) for shard in engine.model.shards}


def test_fusion_changes_no_shard_of_the_weight_stream_and_checkpoints():
    held = []
    for worker, keys in ((Probe, {}), (CudaWorker, TRANSFORMER_ENGINE), (AscendWorker, ASCEND_FUSIONS)):
        config = make_config(model_folder("deepseek_v3"), tp=2, sp=True, **keys)
        with ForkedCluster(TIMEOUT_S) as cluster:
            held.append(start_actor(config, cluster, worker).group.call_all("apply", "actor", held_shards))
    assert held[0][0] and held[0] == held[1] == held[2]


@pytest.mark.parametrize("worker", [CudaWorker, SharpCudaWorker, AscendWorker])
def test_a_deeper_model_waits_for_the_device_no_more_often(worker):
    counts = []
    for layers in (1, 3):
        config = make_config(model_folder("qwen3", num_hidden_layers=layers), cp=2)
        with ForkedCluster(TIMEOUT_S) as cluster:
            counts.append(host_transfers(config, cluster, worker))
    assert counts[0] and counts[0] == counts[1]
