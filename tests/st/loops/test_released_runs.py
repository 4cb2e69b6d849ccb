"""Three iterations of each algorithm give what release 2e661d4 gave. Its results are never written again."""

import shutil

import pytest
from safetensors.torch import load_file

from mindspeed_rl_port.config.load import load_config
from tests.support.paths import FIXTURES
from tests.support.recorded_run import read_rows
from tests.support.resumable import run


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "ppo", "dpo", "sft"])
def test_the_same_tokens_metrics_and_weights(tmp_path, monkeypatch, algorithm):
    folder = shutil.copytree(FIXTURES / "released_runs", tmp_path / "copy")
    monkeypatch.chdir(folder)
    run(load_config(algorithm, folder))

    save, released = folder / "runs" / algorithm, read_rows(folder / f"results/{algorithm}.jsonl")
    for found, expected in zip(read_rows(save / "metrics.jsonl"), released, strict=True):
        log = save / f"rollouts/iter_{found['iteration']:07}.jsonl"
        responses = [row["response_ids"] for row in read_rows(log)] if log.exists() else []
        assert responses == expected.pop("responses")
        for name in [name for name in expected if name.startswith("tokens/")]:
            assert found[name] <= expected.pop(name)  # that release shared only a group's prompt
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    first, last = load_file(folder / "model/model.safetensors"), load_file(save / "hf/model.safetensors")
    for name, expected in load_file(folder / f"results/{algorithm}.safetensors").items():
        assert (last[name] - expected).norm() <= 1e-4 * (expected - first[name]).norm(), name
