import multiprocessing
import os
from unittest.mock import patch

import pytest
import torch

from mindspeed_rl_port.errors import RunError, Stopped, WorkerDiedError
from mindspeed_rl_port.tracking import run_folder
from mindspeed_rl_port.tracking.checkpoints import find_checkpoint
from tests.faulty_workers import Faulty
from tests.recorded_run import read_rows
from tests.resumable import differing, iterations, resumable_config, run, weights

EVERY_ITERATION = {"save_interval": 1, "keep_checkpoints": 1, "eval_iters": 0}


def run_with(faults, folder, stage="sft", layout=None, **keys):
    config = resumable_config(folder, stage, EVERY_ITERATION | keys, **(layout or {"dp": 2}))
    for fault in faults:
        (folder / fault).touch()
    try:
        run(config, Faulty)
    finally:
        assert not multiprocessing.active_children()
        for fault in faults:
            (folder / fault).unlink(missing_ok=True)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run_with([], folder)
    return folder / "run"


def test_dead_workers_restart_for_as_long_as_there_is_progress(tmp_path, unbroken, capsys):
    run_with(["die-1", "die saving-2", "die-3"], tmp_path, max_restarts=1)
    assert capsys.readouterr().out.count("Rank 1 died: killed by SIGKILL.\nRestarting") == 3
    assert differing(unbroken, tmp_path / "run") == []


def test_restarts_without_progress_are_bounded(tmp_path, capsys):
    with pytest.raises(WorkerDiedError, match=r"^Rank 0 died.*\nThat was in phase update\. 1 restart"):
        run_with(["die always-1"], tmp_path, layout={"dp": 1}, max_restarts=1)
    assert capsys.readouterr().out.count("Restarting") == 1


def test_a_kill_in_the_second_save_with_one_kept_leaves_the_first(tmp_path, unbroken, capsys):
    # Rank 0's half-written checkpoint stays, as when the controller is killed too.
    with patch("shutil.rmtree"), pytest.raises(WorkerDiedError, match="phase save"):
        run_with(["die saving-2"], tmp_path, max_restarts=0)
    assert list(tmp_path.glob("run/checkpoints/.*/actor/__0_0.distcp"))
    run_with([], tmp_path)
    assert f"from {tmp_path}/run/checkpoints/iter_0000001" in capsys.readouterr().out
    assert differing(unbroken, tmp_path / "run") == []
    assert iterations(tmp_path / "run") == [3]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, unbroken):
    with pytest.raises(
        RunError, match=r"iteration 2: Rank 1 cannot write.*too large\n.*iter_0000001 is whole"
    ):
        run_with(["fill-2"], tmp_path)
    assert iterations(tmp_path / "run") == [1]
    full = patch.object(run_folder, "publish", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(RunError, match="No space left"):
        run_with([], tmp_path)
    run_with([], tmp_path)
    assert differing(unbroken, tmp_path / "run") == []


@pytest.mark.slow
def test_a_hang_ends_with_each_ranks_stack(tmp_path):
    with pytest.raises(RunError, match=r"Ranks \[0, 1\] did not finish `backward`") as caught:
        run_with(["hang-1"], tmp_path, hang_timeout_minutes=0.25)
    waiting, stuck = str(caught.value).split("\nRanks [")[1:]
    assert "in start_grad_sync" in waiting
    assert "in wait_for_nothing" in stuck.splitlines()[1]


def test_out_of_memory_names_the_phase_and_settings(tmp_path):
    with pytest.raises(
        RunError, match=r"^Out of memory in phase update\. Lower .*max_packing_token_size"
    ) as caught:
        run_with(["allocate-1"], tmp_path, layout={"dp": 1})
    assert "Traceback" not in str(caught.value)


@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 2},
        pytest.param({"tp": 2}, marks=pytest.mark.slow),
        pytest.param({"dp": 2, "bf16": True}, marks=pytest.mark.slow),
        pytest.param(
            {
                "dp": 2,
                "use_distributed_optimizer": True,
                "overlap_grad_reduce": True,
                "overlap_param_gather": True,
            },
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_gradient_that_is_not_finite_is_skipped_everywhere_and_three_stop_the_run(tmp_path, layout, capsys):
    with pytest.raises(RunError, match="not finite in 3 updates in a row"):
        faults = [f"nan-{iteration}" for iteration in (3, 5, 6, 7)]
        run_with(faults, tmp_path, layout=layout, train_iters=9, save_interval=0, save_interval_minutes=0)
    assert capsys.readouterr().out.count("that update was skipped") == 3
    norms = [row["actor/grad_norm"] for row in read_rows(tmp_path / "run/metrics.jsonl")]
    assert [norm is None for norm in norms] == [False, False, True, False, True, True]
    last = find_checkpoint(tmp_path / "run")  # written on the way out
    assert (last.iteration, last.state["optimizer_steps"]) == (6, {"actor": 3})
    assert all(torch.isfinite(tensor).all() for tensor in weights(tmp_path / "run").values())


def test_a_signal_during_a_rollout_saves_the_iteration_before_it(tmp_path):
    keys = {"stage": "ray_grpo", "layout": {"dp": 1}, "save_interval": 0}
    run_with([], tmp_path / "whole", **keys)
    (tmp_path / "pid").write_text(str(os.getpid()))
    with pytest.raises(Stopped, match="SIGTERM"):
        run_with(["signal-3"], tmp_path, **keys)
    assert iterations(tmp_path / "run") == [2]
    run_with([], tmp_path, **keys)
    assert differing(tmp_path / "whole/run", tmp_path / "run") == []
