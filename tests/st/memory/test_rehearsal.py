"""Full-size presets on shapes alone, beside the plan. `make rehearse` runs them all."""

import pytest

from benchmarks.rehearsal import CLUSTER_PRESETS, TOLERANCE, rehearse
from mindspeed_rl_port.errors import UserError

IN_EVERY_RUN = ("grpo_qwen25_32b_A3", "grpo_qwen25_05b_H100")


@pytest.mark.parametrize(
    "name",
    [
        name if name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.slow)
        for name in CLUSTER_PRESETS
    ],
)
def test_a_preset_rehearses_and_its_peak_is_the_plans(name):
    result = rehearse(name)
    assert result["peak_gib"] == pytest.approx(result["planned_gib"], rel=TOLERANCE)
    assert min(result[count] for count in ("tokens", "kernels", "other_gb", "host_waits")) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "block", "layers"),
    [
        ("dapo_qwen3_30b_a3b_16xH100", "glm47_flash", "[24,23]"),
        ("grpo_deepseek_r1_671b_A3", "glm45_air", "[5,6,6,6,6,6,6,5]"),
        ("grpo_deepseek_r1_671b_A3", "kimi_k2_1t", "[7,7,8,8,8,8,8,7]"),
    ],
)
def test_a_block_without_a_preset_rehearses_in_anothers(preset, block, layers):
    overrides = [f"megatron_training.model={block}", f"megatron_training.num_layer_list={layers}"]
    overrides += ["megatron_training.load=null", "generate_config.infer_tensor_parallel_size=2"]
    result = rehearse(preset, overrides)
    assert result["peak_gib"] == pytest.approx(result["planned_gib"], rel=TOLERANCE)


@pytest.mark.slow
def test_gpt_oss_rehearses_with_a_window_across_a_ring():
    keys = [
        "model=gpt_oss_20b",
        "load=null",
        "tensor_model_parallel_size=2",
        "context_parallel_size=2",
    ]
    result = rehearse("dapo_qwen3_30b_a3b_16xH100", [f"megatron_training.{key}" for key in keys])
    assert result["peak_gib"] == pytest.approx(result["planned_gib"], rel=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "tokens", "count", "most"),
    [("grpo_qwen25_05b_H100", 16384, "other_gb", 140), ("dapo_qwen3_30b_a3b_16xH100", 8192, "kernels", 2000)],
)
def test_the_counted_work_stays_within_its_limit(preset, tokens, count, most):
    result = rehearse(preset, [f"rl_config.max_packing_token_size={tokens}"])
    assert result["tokens"] == tokens and result[count] <= most


def test_a_cpu_preset_is_refused():
    with pytest.raises(UserError, match="device=cuda or npu"):
        rehearse("grpo_qwen25_05b_H100", ["megatron_training.device=cpu"])
