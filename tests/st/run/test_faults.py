import itertools
import multiprocessing
import os
import signal
import sys
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
import torch

from mindspeed_rl_port.cluster.launch import Cluster, ForkedCluster
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.errors import RunError, Stopped, WorkerDiedError
from mindspeed_rl_port.loops import launch
from mindspeed_rl_port.loops.offline import Objective
from mindspeed_rl_port.rollout.backend import DECODING_STEPS
from mindspeed_rl_port.rollout.builtin import batch
from mindspeed_rl_port.run.stopping import Stopping
from mindspeed_rl_port.storage import checkpoints
from mindspeed_rl_port.storage.checkpoints import find_checkpoint, list_checkpoints
from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.monitor import Monitor
from tests.support.faulty_workers import Faulty
from tests.support.recorded_run import read_rows, run_config
from tests.support.resumable import differing, iterations, resumable_config, run, weights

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
    with pytest.raises(
        WorkerDiedError, match=r"^Rank 0 died.*\nThat was in phase update\. 1 restart.*\nIf memory"
    ):
        run_with(["die always-1"], tmp_path, layout={"dp": 1}, max_restarts=1)
    assert capsys.readouterr().out.count("Restarting") == 1


def test_a_kill_in_the_second_save_with_one_kept_leaves_the_first(tmp_path, unbroken, capsys):
    # Rank 0's half-written checkpoint stays, as when the controller is killed too.
    with patch("shutil.rmtree"), pytest.raises(WorkerDiedError, match=r"^Rank 1 died"):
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
    full = patch.object(checkpoints, "publish", side_effect=OSError(28, "No space left on device"))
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


@pytest.mark.parametrize("iteration", [2, 3])
def test_a_signal_during_an_evaluation_saves_and_the_resumed_run_evaluates(tmp_path, iteration):
    keys = {"stage": "ray_grpo", "layout": {"dp": 1}, "eval_iters": 1, "eval_interval": 1}
    run_with([], tmp_path / "whole", **keys)
    (tmp_path / "pid").write_text(str(os.getpid()))
    with pytest.raises(Stopped, match="SIGUSR1"):
        run_with([f"signal evaluating-{iteration}"], tmp_path, **keys)
    assert find_checkpoint(tmp_path / "run").iteration == iteration
    row = read_rows(tmp_path / "run/metrics.jsonl")[-1]
    assert row["iteration"] == iteration and "eval/score" not in row
    run_with([], tmp_path, **keys)
    assert differing(tmp_path / "whole/run", tmp_path / "run") == []
    scores = [
        {each.iteration: each.score for each in list_checkpoints(folder / "run")[0]}
        for folder in (tmp_path, tmp_path / "whole")
    ]
    assert scores[0] == scores[1]


def test_a_signal_does_not_wait_for_hanging_verifiers(tmp_path, monkeypatch):
    order = tmp_path / "order"
    rl = {"verifier_function": ["tests.support.user_functions:hanging_on_order"], "verifier_timeout": 20}
    rows = [{"question": question, "answer": str(order)} for question in "ab"]
    monkeypatch.setattr(Monitor, "log", lambda *_: order.write_text(str(os.getpid())))
    with pytest.raises(Stopped, match="SIGTERM"):  # and not: all samples failed
        run(
            run_config(
                tmp_path, "ray_grpo", rows, run={"train_iters": 3}, rl=rl | {"n_samples_per_prompt": 2}
            )
        )
    assert iterations(tmp_path / "run") == [1]


class SignalsMidRollout(Faulty):
    """Signals the controller at the third token of iteration 2, and notes how many tokens a row has drawn."""

    def begin_iteration(self, iteration):
        super().begin_iteration(iteration)
        self._tokens = 0

    def generate(self, *args):
        choose = batch.choose_tokens

        def choose_and_signal(*arguments):
            self._tokens += 1
            if (self._iteration, self._tokens) == (2, 3):
                os.kill(int((self._orders / "pid").read_text()), signal.SIGTERM)
            return choose(*arguments)

        with patch.object(batch, "choose_tokens", choose_and_signal):
            progress = super().generate(*args)
        (self._orders / f"longest-{self._iteration}").write_text(str(self._tokens))
        return progress


@pytest.mark.parametrize("cluster", [ForkedCluster, lambda: Cluster("cpu")], ids=["forked", "in process"])
def test_a_signal_cuts_a_rollout_short_and_none_of_it_is_used(tmp_path, cluster):
    (tmp_path / "pid").write_text(str(os.getpid()))
    sampling = {"ignore_eos": True, "max_tokens": 40}
    config = run_config(tmp_path, "ray_grpo", run={"train_iters": 3}, sampling=sampling)
    with pytest.raises(Stopped), cluster() as workers:
        launch.train(config, workers, SignalsMidRollout)
    assert [int((tmp_path / f"longest-{number}").read_text()) for number in (1, 2)] == [40, DECODING_STEPS]
    assert iterations(tmp_path / "run") == [1]
    assert [file.name for file in tmp_path.glob("run/rollouts/*")] == ["iter_0000001.jsonl"]


@pytest.mark.parametrize(
    ("owner", "name", "failing_call", "saved"),
    # Iteration 0 evaluates, and takes samples for that.
    [(Objective, "samples", 3, 1), (Objective, "evaluate", 2, 2), (Display, "iteration", 3, 2)],
)
def test_any_error_of_the_controller_saves_first(tmp_path, owner, name, failing_call, saved):
    keys = {"layout": {"dp": 1}, "save_interval": 0, "eval_iters": 1, "eval_interval": 2}
    working, calls = getattr(owner, name), itertools.count(1)

    def broken(*arguments):
        if next(calls) == failing_call:
            raise KeyError("odd")
        return working(*arguments)

    with patch.object(owner, name, broken), pytest.raises(KeyError, match="odd"):
        run_with([], tmp_path, **keys)
    assert iterations(tmp_path / "run") == [saved]
    run_with([], tmp_path, **keys)
    run_with([], tmp_path / "whole", **keys)
    assert differing(tmp_path / "whole/run", tmp_path / "run") == []


def test_a_native_abort_is_shown_and_memory_is_not_blamed(tmp_path):
    with pytest.raises(WorkerDiedError, match=r"(?s)rank_1\.log:\n  \| NCCL WARN.*in backward") as caught:
        run_with(["abort-1"], tmp_path, max_restarts=1)
    assert "memory ran out" not in str(caught.value)
    assert (tmp_path / "run/logs/rank_1.log").read_text().count("NCCL WARN") == 2  # one for each start
    assert str(caught.value).count("NCCL WARN") == 1


def test_each_group_has_its_own_logs(tmp_path):
    run(resumable_config(tmp_path, "dpo", {"train_iters": 1}, {"use_integrated_worker": False}))
    assert sorted(file.name for file in tmp_path.glob("run/logs/*")) == ["rank_0.log", "ref_rank_0.log"]


@pytest.mark.parametrize(("number", "connect"), [(signal.SIGINT, os.pipe), (signal.SIGHUP, os.openpty)])
def test_a_signal_that_also_closes_the_output_still_saves(tmp_path, monkeypatch, capfd, number, connect):
    (tmp_path / "job.yaml").write_text(resumable_config(tmp_path, run={"eval_iters": 0}).to_yaml())
    reader, writer = connect()

    def close_and_signal(*_):
        os.close(reader)
        os.dup2(writer, 2)
        os.kill(os.getpid(), number)

    monkeypatch.setattr(launch, "train", lambda config, cluster: run(config))
    monkeypatch.setattr(Monitor, "log", close_and_signal)
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL))
        stack.callback(os.close, stderr := os.dup(2))
        stack.callback(os.dup2, stderr, 2)
        for name in ("stdout", "stderr"):
            stack.enter_context(patch.object(sys, name, stack.enter_context(open(os.dup(writer), "w"))))
        stack.callback(os.close, writer)
        assert main(["train", "--config-dir", str(tmp_path), "--config-name", "job"]) == 128 + number
    assert iterations(tmp_path / "run") == [1]


def test_nohup_is_respected():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with Stopping(None) as stopping:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert stopping.signal is None


def test_with_resume_never_no_message_advises_the_same_command(tmp_path, capsys):
    for fault in ("die-1", "allocate-1", "fill-2"):
        with pytest.raises(RunError, match="run again without resume=never"):
            run_with([fault], tmp_path, layout={"dp": 1}, resume="never", max_restarts=0)
    run_with([], tmp_path, layout={"dp": 1}, resume="never", exit_duration_in_mins=1e-6)
    assert "run again without resume=never" in capsys.readouterr().out
    with patch.object(launch, "train", side_effect=Stopped(signal.SIGTERM)):
        assert main(["train", "--config-dir", str(tmp_path / "run"), "--config-name", "config"]) == 143
    advice = capsys.readouterr().err
    assert "run again without resume=never" in advice and f"msrl export {tmp_path / 'run'} OUT" in advice


class WrongSampler(Faulty):
    """Off by 20 nats in one token of iteration 1, and by 1.5 in every token after that."""

    def generate(self, *args):
        finished = super().generate(*args)
        if self._iteration > 1:
            for progress in finished.values():
                np.asarray(progress.log_probs)[:] -= 1.5
        elif 0 in finished:  # the run's first ticket
            finished[0].log_probs[0] -= 20
        return finished


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_wrong_sampler_stops_the_run_before_the_step_and_an_outlier_does_not(tmp_path, epochs):
    config = resumable_config(
        tmp_path, "ray_grpo", {"eval_iters": 0}, {"epochs": epochs, "mini_batch_size": 4}
    )
    with pytest.raises(RunError, match=r"not running the same model.* 1\.5 a token"):
        run(config, WrongSampler)
    (row,) = read_rows(tmp_path / "run/metrics.jsonl")
    tokens = row["response_length/mean"] * row["train/samples"]
    assert row["rollout/logprob_gap"] == pytest.approx(20 / tokens, abs=1e-4)
    last = find_checkpoint(tmp_path / "run")
    assert (last.iteration, last.state["optimizer_steps"]) == (1, {"actor": epochs})
