"""Each cluster preset, shrunk to a tiny model and few ranks, trains on the simulated form of its device."""

import math

import pytest

from benchmarks.rehearsal import CLUSTER_PRESETS
from tests.soak.shrunk_presets import errors_against_cpu, run_command, run_forked, shrinking
from tests.support.recorded_run import read_rows

IN_EVERY_RUN = ("grpo_qwen25_05b_H100",)
COMPARED = ("grpo_qwen25_32b_A3", "dapo_qwen3_30b_a3b_A3", "grpo_qwen25_7b_8xH100")


@pytest.mark.parametrize(
    "name",
    [
        name if name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.slow)
        for name in CLUSTER_PRESETS
    ],
)
def test_a_shrunk_preset_trains(name, tmp_path, capsys):
    overrides = shrinking(name, tmp_path)
    assert overrides["rl_config.actor_resource.num_npus"] <= 8
    run_forked(name, overrides)
    last = read_rows(tmp_path / "run" / "metrics.jsonl")[-1]
    assert last["iteration"] == 1
    assert 0 < last["actor/grad_norm"] < math.inf
    assert (tmp_path / "run" / "hf" / "model.safetensors").exists()
    assert "Memory: fits" in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", COMPARED)
def test_a_resumed_preset_takes_the_updates_of_a_cpu(name, tmp_path):
    errors = errors_against_cpu(name, tmp_path)
    assert max(errors.values()) <= 1e-4, errors


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPARED)
def test_so_does_its_own_command_on_ray(name, tmp_path):
    errors = errors_against_cpu(name, tmp_path, run_command, widest_tp=4)
    assert max(errors.values()) <= 1e-4, errors
