"""Each scenario runs in its own interpreter, since Ray keeps state for the life of a process."""

import dataclasses
import ipaddress
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.cluster.ray_session import ray_session
from mindspeed_rl_port.errors import RunError, UserError
from tests.ut.test_cluster_groups import Worker, survivors

ROOT = Path(__file__).parents[2]


@pytest.fixture
def scenario(tmp_path):
    """Runs a function of this file, and checks that it was silent and left nothing behind."""

    def run(function, exit_code=0):
        # Ray's sockets need a short path. A fresh one also hides any cluster that this machine runs.
        with tempfile.TemporaryDirectory(dir="/tmp") as temp:
            hidden = ("RAY_", "OMP_NUM_THREADS", "PYTHONPATH")
            env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
            script = (
                f"import sys; sys.path.insert(0, {str(ROOT)!r}); "
                f"from tests.st.test_ray_cluster import {function.__name__} as scenario; scenario()"
            )
            done = subprocess.run(
                [sys.executable, "-c", script],
                cwd=tmp_path,
                env={**env, "TMPDIR": temp},
                capture_output=True,
                text=True,
                timeout=600,
            )
            assert (done.stderr, done.stdout, done.returncode) == ("", "", exit_code)
            assert not list(Path(temp).glob("msrl-*"))
        assert not survivors((tmp_path / "pids").read_text().split(), patience_s=5)

    return run


def record_processes():
    processes = psutil.Process().children(recursive=True)
    Path("pids").write_text(" ".join(str(process.pid) for process in processes))
    return processes


def assert_on_loopback(processes):
    sockets = [each for process in processes if process.is_running() for each in process.net_connections()]
    assert sockets
    for address in (end.ip for each in sockets for end in (each.laddr, each.raddr) if end):
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def private_cluster():
    home = os.environ["HOME"]
    with Cluster("cpu") as cluster:
        here = cluster.start(Worker, 1)
        assert "ray" not in sys.modules
        group = cluster.start(Worker, 2, share_with=here)
        assert group.call("total", [(1,), (2,)]) == [(0, 3), (1, 3)]
        assert here.call_all("total", 5) == [(0, 5)]
        assert os.environ["HOME"] == home
        cores = int(sys.modules["ray"].cluster_resources()["CPU"])
        for rank, place in enumerate(group.call_all("place")):
            assert (place["cwd"], place["env"]["HOME"]) == (os.getcwd(), home)
            assert (place["env"]["LOCAL_RANK"], place["threads"]) == (str(rank), max(1, cores // 2))
        assert_on_loopback([psutil.Process(), *record_processes()])
        with pytest.raises(RunError, match=r"^Rank 1 died: its process was killed"):
            group.call_all("fail", 1, None)


def test_a_private_cluster_stays_on_loopback_and_reports_a_dead_rank(scenario):
    scenario(private_cluster)


def eight_ranks_then_an_error():
    with pytest.raises(UserError, match=r"^bad row$"), Cluster("cpu") as cluster:
        group = cluster.start(Worker, 8)
        record_processes()
        assert group.call_all("total", 1) == [(rank, 8) for rank in range(8)]
        group.call_all("fail", 5, UserError("bad row"))


@pytest.mark.slow
def test_ranks_may_outnumber_cores_and_an_error_ends_them(scenario):
    scenario(eight_ranks_then_an_error)


class Terminator(Worker):
    def terminate(self, pid):
        os.kill(pid, signal.SIGTERM)
        time.sleep(600)


def terminated_during_a_call():
    with Cluster("cpu") as cluster:
        group = cluster.start(Terminator, 2)
        record_processes()
        group.call("terminate", [(os.getpid(),), (os.getpid(),)])


@pytest.mark.slow
def test_sigterm_leaves_nothing(scenario):
    scenario(terminated_during_a_call, exit_code=128 + signal.SIGTERM)


def two_pretend_gpus():
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 2}'
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    with ray_session() as session, ExitStack() as groups:
        from mindspeed_rl_port.cluster.ray_group import RayGroup

        def start(size, shared=()):
            group = groups.enter_context(RayGroup(session, "cuda", Worker, size, shared))
            places = [place["env"] for place in group.call_all("place")]
            assert {place["LOCAL_RANK"] for place in places} == {"0"}
            return group, [place["CUDA_VISIBLE_DEVICES"] for place in places]

        session = dataclasses.replace(session, resource_wait_s=5)
        actor, (first,) = start(1)
        critic, devices = start(2, actor.slots)
        assert (devices[0], sorted(devices)) == (first, ["0", "1"])
        record_processes()
        actor.close()
        with pytest.raises(UserError, match="1 GPU needed, 0 of 2 free"):
            start(1)
        critic.close()
        assert sorted(start(2)[1]) == ["0", "1"]


@pytest.mark.slow
def test_groups_share_devices_and_give_them_back(scenario):
    scenario(two_pretend_gpus)


def guest():
    with Cluster("cpu") as cluster:
        assert cluster.start(Worker, 2).call_all("total", 1) == [(0, 2), (1, 2)]
        assert not psutil.Process().children()


def host():
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 2}'
    with ray_session():
        import ray

        from mindspeed_rl_port.cluster.ray_session import TOKEN

        record_processes()
        address = ray.get_runtime_context().gcs_address
        record = Path(os.environ["TMPDIR"], "ray", "ray_current_cluster")
        record.parent.mkdir(exist_ok=True)
        command = [sys.executable, "-c", f"from {__name__} import guest; guest()"]
        env = {**os.environ, "RAY_AUTH_TOKEN": TOKEN}
        subprocess.run(command, cwd=ROOT, env={**env, "RAY_ADDRESS": address}, check=True)
        record.write_text(address)  # as `ray start` does
        subprocess.run(command, cwd=ROOT, env=env, check=True)


@pytest.mark.slow
def test_a_running_cluster_is_joined_and_left_running(scenario):
    scenario(host)


@pytest.mark.parametrize("address", ["auto", "127.0.0.1", "ray://127.0.0.1:10001"])
def test_an_address_without_a_cluster_is_refused(address, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(UserError, match=f"RAY_ADDRESS={address}"), ray_session():
        pass
