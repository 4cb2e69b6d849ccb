"""The CUDA and Ascend code on the simulated device, against transformers."""

import pytest
from megatron.core import optimizer
from megatron.core.transformer.moe import moe_utils

from mindspeed_rl_port.cluster.launch import ForkedCluster
from simulator.cluster import SimulatedCluster
from tests.support.device_cases import ASCEND_FUSIONS, LAYOUTS, TRANSFORMER_ENGINE, start_actor
from tests.support.simulated import (
    KINDS,
    Counted,
    FlashInFp32,
    match_transformers,
    simulated_config,
    waits_for_each_layer,
)
from tests.support.tiny import TIMEOUT_S, Probe, assert_matches, model_folder

FLASH = {"flash forward", "flash backward"}
FUSION = {"npu_fusion_attention", "npu_fusion_attention_grad"}
WITH_EXPERTS = ("qwen3_moe", "deepseek_v3", "gpt_oss")
# The other layouts already put each vendor's kernel under a ring, Ulysses and TP.
SLOW = ("ring 3, padded rows", "TP x PP", "hybrid CP")
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in LAYOUTS]


@pytest.mark.parametrize("name", NAMES)
def test_flash_and_transformer_engine_match_transformers(name):
    family, layout = LAYOUTS[name]
    grouped = {"TE grouped GEMM"} if family in WITH_EXPERTS else set()
    called = match_transformers(simulated_config("cuda", family, **layout, **TRANSFORMER_ENGINE), FlashInFp32)
    assert called == {*FLASH, "TE norm", "TE linear", *grouped}


@pytest.mark.parametrize("name", NAMES)
def test_ascend_kernels_match_transformers(name):
    family, layout = LAYOUTS[name]
    grouped = {"npu_grouped_matmul"} if family in WITH_EXPERTS else set()
    called = match_transformers(simulated_config("npu", family, **layout, **ASCEND_FUSIONS))
    swiglu = set() if family == "gpt_oss" else {"npu_swiglu"}  # its activation is another
    assert called == {*FUSION, "npu_rms_norm", "npu_rotary_mul", *swiglu, *grouped}


@pytest.mark.parametrize(
    ("kind", "bf16", "expected"),
    [("cuda", True, FLASH), ("cuda", False, set()), ("npu", True, FUSION)],  # fp32 takes the tiled kernel
)
def test_each_precision_takes_its_kernel_and_nothing_is_fused_unasked(kind, bf16, expected):
    assert match_transformers(simulated_config(kind, cp=2, run={"bf16": bf16})) == expected


def test_replicated_weights_are_summed_over_tp_on_a_device_that_replaces_parameters():
    """torch's own layers this time: norms, MLA's down-projections and routers are all built on the host."""
    assert match_transformers(simulated_config("cuda", "deepseek_v3", tp=2, sp=True)) == set()


def test_fused_swiglu_alone_serves_experts_with_no_tokens():
    config = simulated_config("npu", "deepseek_v3", use_fused_swiglu=True, micro_batch_size=1)
    assert match_transformers(config) == {*FUSION, "npu_swiglu"}


class CpuBesideCudaLibraries(Probe):
    """As if Megatron had found Transformer Engine's kernels, which take no CPU tensor."""

    def __init__(self, *args):
        def refuse(*args, **kwargs):
            raise RuntimeError("expected a CUDA tensor")

        optimizer.USING_PYTORCH_OPTIMIZER = False
        optimizer.Adam = moe_utils.te_general_gemm = refuse
        for name in ("multi_tensor_applier", "l2_norm_impl", "multi_tensor_scale_impl"):
            setattr(optimizer.clip_grads, name, refuse)
        super().__init__(*args)


def test_a_cpu_run_takes_nothing_from_installed_cuda_libraries():
    assert_matches(model_folder("qwen3_moe"), worker=CpuBesideCudaLibraries)


def held_shards(engine):
    return {(shard.cut, shard.index, shard.tensor.shape) for shard in engine.shards}


def test_fusion_changes_no_shard_of_the_weight_stream_and_checkpoints():
    held = []
    for kind, keys in (("cpu", {}), ("cuda", TRANSFORMER_ENGINE), ("npu", ASCEND_FUSIONS)):
        config = simulated_config(kind, "deepseek_v3", tp=2, sp=True, **keys)
        with ForkedCluster(TIMEOUT_S) if kind == "cpu" else SimulatedCluster(kind, TIMEOUT_S) as cluster:
            held.append(start_actor(config, cluster, Counted).apply(held_shards))
    assert held[0][0] and held[0] == held[1] == held[2]


@pytest.mark.parametrize("kind", KINDS)
def test_a_deeper_model_waits_for_the_device_no_more_often(kind):
    assert not waits_for_each_layer(kind, cp=2, run={"bf16": True}, **ASCEND_FUSIONS)
