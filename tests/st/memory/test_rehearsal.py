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


def test_a_cpu_preset_is_refused():
    with pytest.raises(UserError, match="device=cuda or npu"):
        rehearse("grpo_qwen25_05b_H100", ["megatron_training.device=cpu"])
