"""Checkpoints that hold groups in flight."""

from collections import Counter

import pytest

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.run.saved_groups import read_in_flight
from mindspeed_rl_port.storage.checkpoints import find_checkpoint
from tests.support.recorded_run import read_rows
from tests.support.resumable import differing, run, run_until, stale_config

slow = pytest.mark.slow


def saved_turns(save):
    groups = read_in_flight(find_checkpoint(save).path)
    return [turn for group in groups for attempt in group.attempts for turn in attempt.values()]


def trained_rows(save):
    return [row for path in sorted(save.glob("rollouts/iter_*")) for row in read_rows(path)]


@pytest.mark.parametrize(
    ("stage", "layout"),
    [
        ("ray_grpo", {}),
        pytest.param("ray_dapo", {}, marks=slow),
        pytest.param("ray_ppo", {}, marks=slow),
        pytest.param("ray_dapo", {"dp": 2, "bf16": True}, marks=slow),
    ],
)
def test_a_run_stopped_with_half_written_responses_ends_bit_identical(tmp_path, stage, layout):
    run(stale_config(tmp_path / "whole", stage, **layout))
    config, half_written = stale_config(tmp_path / "broken", stage, **layout), 0
    for iteration in (1, 2):
        run_until(config, iteration)
        half_written += sum(
            t.finish_reason == "paused" and len(t.ids) for t in saved_turns(tmp_path / "broken/run")
        )
    run(config)
    assert half_written and differing(tmp_path / "whole/run", tmp_path / "broken/run") == []
    assert any(len(set(row["versions"])) > 1 for row in trained_rows(tmp_path / "whole/run"))


@slow
def test_evaluation_changes_no_sample(tmp_path):
    run(stale_config(tmp_path / "often", run={"eval_interval": 1}))
    run(stale_config(tmp_path / "never", run={"eval_interval": 0}))
    assert differing(tmp_path / "often/run", tmp_path / "never/run") == ["metrics"]


def test_after_a_change_the_rows_in_flight_start_again(tmp_path, capsys):
    run_until(stale_config(tmp_path), 1)
    with pytest.raises(UserError, match="max_staleness: 2 -> 0"):
        run(stale_config(tmp_path, rl={"max_staleness": 0}))
    run(stale_config(tmp_path, run={"resume": "allow_changes"}, rl={"max_staleness": 0}))
    assert "the 4 groups that were in flight start again" in capsys.readouterr().out
    rows = trained_rows(tmp_path / "run")
    assert Counter(row["position"] for row in rows) == dict.fromkeys(range(16), 3)
    assert [set(row["versions"]) for row in rows] == [{version} for version in range(4) for _ in range(12)]
