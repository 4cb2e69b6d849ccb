"""The fused forms against transformers: uncompiled on the simulated device, and compiled on the CPU."""

from unittest.mock import patch

import pytest

from mindspeed_rl_port.devices import compiled
from mindspeed_rl_port.devices.grouped import TorchGemm
from mindspeed_rl_port.loops.launch import train
from mindspeed_rl_port.memory import working_sizes
from simulator.cluster import SimulatedCluster
from tests.support.device_cases import OVERLAP, AllFused
from tests.support.recorded_run import run_config
from tests.support.simulated import Counted, match_transformers, simulated_config
from tests.support.tiny import TIMEOUT_S, Probe, assert_matches, model_folder

GROUPED = {"moe_grouped_gemm": True, "transformer_impl": "local"}
UNALIGNED_LORA = {"lora_target_modules": "all-linear", "lora_r": 3}


class NarrowHead(AllFused, Counted):
    """Several chunks on each rank, of which the last is not full."""

    def __init__(self, *args):
        working_sizes.FUSED_CHUNK_COLUMNS = 24
        super().__init__(*args)
        assert self.offloaders["actor"].engine.fused.add_product
        assert self.offloaders["actor"].engine.fused.fp32_product


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_moe", {"dp": 2, "ep": 2, "ddp_bucket_size": 500, **OVERLAP}),
        ("qwen3_moe", {"dp": 2, "use_distributed_optimizer": True}),
        pytest.param("deepseek_v3", {"tp": 2, "sp": True, **UNALIGNED_LORA}, marks=pytest.mark.slow),
        ("qwen2", {"tp": 2, "swap_attention": True, "recompute_activation_function": True, **OVERLAP}),
    ],
    ids=[
        "EP, overlapped",
        "weights in one buffer",
        "frozen, split experts",
        "swapped and recomputed, overlapped",
    ],
)
def test_every_form_at_once_matches_transformers(family, keys):
    match_transformers(simulated_config("cuda", family, **keys, **GROUPED), NarrowHead)


class OneRankCannotGroup(Counted):
    def __init__(self, config, sources, device, rank, *args):
        if rank:
            TorchGemm.forward = None
        super().__init__(config, sources, device, rank, *args)
        assert not self.offloaders["actor"].engine.fused.grouped_gemm and len(self.notices()) == rank


def test_a_form_that_fails_on_one_rank_gives_way_on_all():
    match_transformers(simulated_config("cuda", "qwen3_moe", dp=2, **GROUPED), OneRankCannotGroup)


class NoCompiler(Probe):
    def __init__(self, *args):
        with patch.object(compiled, "generate", side_effect=OSError("no C compiler")):
            super().__init__(*args)


def test_a_run_without_a_compiler_trains_and_says_so_once(tmp_path, capfd):
    generate = {"backend": "builtin", "sampling_config": {"max_tokens": 4}}
    run = {"device": "cuda", "train_iters": 1}
    config = run_config(tmp_path, "ray_grpo", run=run, sections={"generate_config": generate})
    with SimulatedCluster("cuda", TIMEOUT_S) as cluster:
        train(config, cluster, NoCompiler)
    assert "".join(capfd.readouterr()).count("Using the plain form of SwiGLU, RoPE, log-prob head") == 1
    assert (tmp_path / "run/hf/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_the_compiled_forms_match_transformers_on_the_cpu(family):
    assert_matches(model_folder(family), worker=AllFused, fused_kernels=True)
