"""Faults as a user meets them: the real command, on Ray, under torchrun and in one process."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.paths import ROOT
from tests.support.processes import isolated, survivors
from tests.support.recorded_run import read_rows, run_config
from tests.support.resumable import differing, iterations, resumable_config, run
from tests.support.separate import separate_config, started_processes

ENDLESS = {"train_iters": 10**6, "eval_iters": 0, "lr": 1e-3}
# While the file `hold` exists, a run that has finished iteration 3 waits in its verifier.
HOLDING_VERIFIER = """
import time
from pathlib import Path

from tests.support.user_functions import checksum

HERE = Path(__file__).parent

def reward(response, label, row):
    while (HERE / "hold").exists() and (HERE / "killed/run/rollouts/iter_0000003.jsonl").exists():
        (HERE / "state").write_text("waiting")
        time.sleep(0.1)
    return checksum(response, label, row)
"""


@contextmanager
def command(config, *launcher):
    folder = Path(config.run.save).parent
    (folder / "run.yaml").write_text(config.to_yaml())
    arguments = ["-m", "mindspeed_rl_port", "train", "--config-name", str(folder / "run.yaml")]
    # Ray's sockets need a short path. A fresh one also hides any cluster that this machine runs.
    with tempfile.TemporaryDirectory(dir="/tmp") as temp, (folder / "log").open("w") as log:
        variables = {**os.environ, "TMPDIR": temp, "PYTHONPATH": str(ROOT), "RAY_ADDRESS": "local"}
        process = psutil.Popen(
            [*(launcher or [sys.executable]), *arguments],
            stdout=log,
            stderr=subprocess.STDOUT,
            env=variables,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    each.kill()


def wait_for(text, process, log, file=None):
    """Until the log, or another file, holds the text."""
    deadline = time.monotonic() + 600
    while text not in (file or log).read_text():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


def assert_saved_every_iteration_once(save):
    logged = [row["iteration"] for row in read_rows(save / "metrics.jsonl")]
    assert logged == list(range(1, iterations(save)[-1] + 1))


def kill_a_rank(process):
    for each in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "RayRank" in " ".join(each.cmdline()):
                return each.kill()
    pytest.fail("the command has no rank on Ray")


def test_on_ray_a_run_that_loses_a_rank_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    """The rank dies in iteration 4, so iteration 3 is trained again from the checkpoint of iteration 2."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as forked ranks have, so that sums round alike
    (tmp_path / "verifier.py").write_text(HOLDING_VERIFIER)
    keys, rl = (
        {"train_iters": 5, "save_interval": 2},
        {"verifier_function": [f"{tmp_path}/verifier.py:reward"]},
    )
    run(resumable_config(tmp_path / "unbroken", "ray_grpo", keys, rl, dp=2))

    hold, state, log = tmp_path / "hold", tmp_path / "state", tmp_path / "killed/log"
    hold.touch()
    state.touch()
    with command(resumable_config(tmp_path / "killed", "ray_grpo", keys, rl, dp=2)) as process:
        wait_for("waiting", process, log, state)
        everyone = process.children(recursive=True)
        kill_a_rank(process)
        hold.unlink()
        assert process.wait(timeout=600) == 0, log.read_text()
        assert not survivors([each.pid for each in everyone], patience_s=5)
    shown = log.read_text()
    assert shown.count(" died: ") == 1 and "Resuming after iteration 2" in shown, shown
    assert differing(tmp_path / "unbroken/run", tmp_path / "killed/run") == []


@pytest.mark.slow
def test_on_ray_a_killed_rank_restarts_and_ctrl_c_saves(tmp_path):
    log = tmp_path / "log"
    with command(resumable_config(tmp_path, run={**ENDLESS, "save_interval": 20}, dp=2)) as process:
        wait_for("iter_0000020", process, log)
        everyone = process.children(recursive=True)
        kill_a_rank(process)
        wait_for("Resuming after iteration", process, log)
        wait_for("iter_0000060", process, log)
        everyone += process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.wait() == 130
        assert not survivors([each.pid for each in everyone], patience_s=5)
    assert (log.read_text().count(" died: "), log.read_text().count("Traceback")) == (1, 0), log.read_text()
    assert_saved_every_iteration_once(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "whom"),
    [(signal.SIGTERM, "group"), (signal.SIGTERM, "all"), (signal.SIGUSR1, "all"), (signal.SIGHUP, "group")],
)
def test_on_ray_a_schedulers_signal_saves_while_verifiers_hang(tmp_path, number, whom):
    log, order = tmp_path / "log", tmp_path / "order"
    rows = [{"question": question, "answer": str(order)} for question in "abcd"]
    rl = {"verifier_function": ["tests.support.user_functions:hanging_on_order"], "verifier_timeout": 500}
    with command(run_config(tmp_path, "ray_grpo", rows, run=ENDLESS, rl=rl, dp=2)) as process:
        wait_for(" 2/", process, log)
        order.touch()
        while not order.with_suffix(".seen").exists():
            time.sleep(0.1)
        everyone, start = process.children(recursive=True), time.monotonic()
        if whom == "group":
            os.killpg(process.pid, number)
        else:
            for each in (*reversed(everyone), process):
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(number)
        temp = Path(process.environ()["TMPDIR"])
        assert process.wait(timeout=200) == 128 + number, log.read_text()
        print(f"Stopped in {time.monotonic() - start:.1f} s")
        assert not survivors([each.pid for each in everyone], patience_s=5)
        assert not list(temp.glob("msrl-*"))
    assert "Traceback" not in log.read_text()
    assert_saved_every_iteration_once(tmp_path / "run")


@pytest.mark.slow
def test_a_crash_in_the_controllers_process_is_shown(tmp_path):
    (tmp_path / "loss.py").write_text(
        "import os, resource\n\ndef crash(*args, **kwargs):\n    print('in the loss')\n"
        "    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "    os.write(2, b'device-side assert\\n')\n    os.abort()\n"
    )
    rl = {"policy_loss": f"{tmp_path}/loss.py:crash"}
    with command(resumable_config(tmp_path, "ray_grpo", ENDLESS, rl)) as process:
        assert process.wait(timeout=600) == -signal.SIGABRT
        deadline = time.monotonic() + 60
        while "in crash" not in (tmp_path / "log").read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
    shown, kept = (tmp_path / "log").read_text(), (tmp_path / "run/logs/rank_0.log").read_text()
    assert "\nin the loss\n" in shown and "  | device-side assert\n" in shown
    assert kept.splitlines()[1:4] == ["in the loss", "device-side assert", "Fatal Python error: Aborted"]


@pytest.mark.slow
def test_under_torchrun_sigterm_saves(tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    with command(resumable_config(tmp_path, run=ENDLESS, dp=2), *isolated(), *torchrun) as process:
        wait_for(" 3/", process, tmp_path / "log")
        everyone = process.children(recursive=True)
        process.terminate()
        process.wait()
        assert not survivors([each.pid for each in everyone], patience_s=5)
    assert_saved_every_iteration_once(tmp_path / "run")
    assert sorted(file.name for file in tmp_path.glob("run/logs/*")) == ["rank_0.log", "rank_1.log"]


@pytest.mark.slow
def test_a_hang_in_the_controllers_process_ends_with_its_stack(tmp_path):
    (tmp_path / "loss.py").write_text("import time\n\ndef stuck(*args, **kwargs):\n    time.sleep(600)\n")
    keys, rl = {**ENDLESS, "hang_timeout_minutes": 0.25}, {"policy_loss": f"{tmp_path}/loss.py:stuck"}
    with command(resumable_config(tmp_path, "ray_grpo", keys, rl)) as process:
        assert process.wait(timeout=600) == 1
    assert "did not finish `backward` within 15 s" in (tmp_path / "log").read_text()
    assert "line 4 in stuck" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_on_ray_samplers_are_restarted_and_none_outlives_the_controller(tmp_path):
    log, logs = tmp_path / "log", tmp_path / "run/logs"
    with command(separate_config(tmp_path, 1, {**ENDLESS, "hang_timeout_minutes": 2})) as process:

        def train_on():
            """For longer than the groups in flight could last."""
            done = len(list(tmp_path.glob("run/rollouts/iter_*")))
            while not (tmp_path / f"run/rollouts/iter_{done + 5:07}.jsonl").exists():
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)

        for number in (signal.SIGKILL, signal.SIGSTOP):
            train_on()
            os.kill(started_processes(logs / "sampler_0_rank_0.log")[-1], number)
        train_on()
        *lost, last = started_processes(logs / "sampler_0_rank_0.log")
        assert len(lost) == 2 and not survivors(lost) and len(started_processes(logs / "rank_0.log")) == 1
        everyone = [each.pid for each in process.children(recursive=True)]
        process.kill()
        assert last in everyone and not survivors(everyone)
