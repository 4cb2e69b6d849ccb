"""Ranks that torchrun started, in a network namespace that has only loopback."""

import subprocess
import sys

import pytest

from mindspeed_rl_port.cluster.launch import open_cluster
from mindspeed_rl_port.errors import UserError
from tests.support.paths import ROOT
from tests.support.processes import isolated

SCRIPT = """
import functools, sys
from mindspeed_rl_port.cluster import torchrun
from mindspeed_rl_port.cluster.launch import open_cluster
from mindspeed_rl_port.errors import RunError, UserError
from tests.support.gloo_worker import Worker

if torchrun.is_follower():
    sys.exit(torchrun.serve())
try:
    with open_cluster("cpu") as cluster:
        {controller}
except (UserError, RunError) as error:
    print(error, flush=True)
    sys.exit(2)
"""


def launch(controller, *options):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port=29500"]
    torchrun += options
    script = SCRIPT.format(controller=controller)
    command = [*isolated(), *torchrun, "--master-addr=127.0.0.1", "--no-python", sys.executable, "-c", script]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_rank_0_controls_and_works(tmp_path):
    group = f"cluster.start(functools.partial(Worker, closed_in={str(tmp_path)!r}), 2)"
    done = launch(f"print({group}.call('total', [(1,), (2,)]))")
    assert (done.returncode, done.stdout) == (0, "[(0, tensor(3)), (1, tensor(3))]\n"), done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


@pytest.mark.slow
def test_restarted_ranks_see_none_of_the_last_attempts_keys():
    steps = [
        "import os, torch.distributed as dist",
        "group = cluster.start(Worker, 2)",
        "print(dist.group.WORLD.get_group_store().add('starts', 1), flush=True)",
        "os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and os._exit(1)",
    ]
    done = launch("; ".join(steps), "--max-restarts=1")
    assert (done.returncode, done.stdout) == (0, "1\n1\n"), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("controller", "shown"),
    [
        ("cluster.start(Worker, 2).call_all('fail', 0, UserError('bad row'))", "bad row\n"),
        ("cluster.start(Worker, 2).call_all('fail', 1, UserError('bad row'))", "bad row\n"),
        ("raise UserError('no data')", "no data\n"),
        ("pass", ""),
    ],
)
def test_the_job_ends_with_the_controller(controller, shown):
    done = launch(controller)
    assert (done.stdout, done.returncode == 0) == (shown, not shown)
    assert "by peer" not in done.stderr
    assert "SIGABRT" not in done.stderr


def test_another_number_of_ranks_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="started 2 processes, but the run needs 4"):
        open_cluster("cpu").start(dict, 4)
