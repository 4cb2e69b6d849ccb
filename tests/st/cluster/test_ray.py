"""Each scenario runs in its own interpreter, since Ray keeps state for the life of a process."""

import dataclasses
import ipaddress
import itertools
import os
import re
import signal
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import psutil
import pytest

from mindspeed_rl_port.cluster.group import environment
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.cluster.private_ray import TOKEN, private_environment
from mindspeed_rl_port.cluster.ray_session import RankNeeds, ray_session
from mindspeed_rl_port.errors import RunError, UserError, WorkerDiedError
from mindspeed_rl_port.signals import SCHEDULER_SIGNALS
from tests.support.bare_worker import Bare
from tests.support.gloo_worker import Worker
from tests.support.paths import ROOT
from tests.support.processes import survivors


@pytest.fixture
def scenario(tmp_path):
    """Runs a function of this file, and checks that it was silent and left nothing behind."""

    def run(function, exit_code=0, news=""):
        # Ray's sockets need a short path. A fresh one also hides any cluster that this machine runs.
        with tempfile.TemporaryDirectory(dir="/tmp") as temp:
            hidden = ("RAY_", "OMP_NUM_THREADS", "PYTHONPATH")
            env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
            script = (
                f"import sys; sys.path.insert(0, {str(ROOT)!r}); "
                f"from {__name__} import {function.__name__} as scenario; scenario()"
            )
            done = subprocess.run(
                [sys.executable, "-c", script],
                cwd=tmp_path,
                env={**env, "TMPDIR": temp},
                capture_output=True,
                text=True,
                timeout=600,
            )
            assert news in done.stderr, done.stderr
            errors = re.sub(r"Waiting \d+ s more for Ray: .*\n", "", done.stderr)
            assert (errors, done.stdout, done.returncode) == ("", "", exit_code), errors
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
            assert not any("CUDA_VISIBLE_DEVICES" in place for place in places)
            return group, [place["LOCAL_RANK"] for place in places]

        session = dataclasses.replace(session, resource_wait_s=5)
        actor, (first,) = start(1)
        critic, devices = start(2, actor.slots)
        assert devices == ["0", "1"] and devices[critic.slots.index(actor.slots[0])] == first
        record_processes()
        actor.close()
        with pytest.raises(UserError, match="1 GPU needed, 0 of 2 free"):
            start(1)
        critic.close()
        assert start(2)[1] == ["0", "1"]


@pytest.mark.slow
def test_groups_share_devices_and_give_them_back(scenario):
    scenario(two_pretend_gpus, news="more for Ray: 1 GPU needed, 0 of 2 free on 1 node(s).")


def devices_that_the_user_lists():
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 3, "NPU": 2}'
    os.environ.update(CUDA_VISIBLE_DEVICES="10,2,7", ASCEND_RT_VISIBLE_DEVICES="4,5")
    with ray_session() as session:
        from mindspeed_rl_port.cluster.ray_group import RayGroup

        for kind, variable, indices in (
            ("cuda", "CUDA_VISIBLE_DEVICES", "120"),
            ("npu", "ASCEND_RT_VISIBLE_DEVICES", "01"),
        ):
            with RayGroup(session, kind, Bare, len(indices)) as group:
                record_processes()
                seen = group.call_all("variables", "LOCAL_RANK", variable)
                assert seen == [(rank, index, os.environ[variable]) for rank, index in enumerate(indices)]


def test_ranks_are_in_device_order_and_see_their_neighbours(scenario):
    scenario(devices_that_the_user_lists)


def variables_before_torch():
    from mindspeed_rl_port.cluster.ray_session import rank_needs
    from tests.support.recorded_run import run_config

    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 2}'
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    with Cluster("cuda", in_process=False) as cluster:
        cluster.needs = rank_needs(run_config(Path.cwd(), "sft", tp=2), "cuda")
        group = cluster.start(Bare, 1)
        record_processes()
        assert group.call_all("at_import", "CUDA_DEVICE_MAX_CONNECTIONS") == [("1", False)]


def test_a_rank_has_its_drivers_variables_before_it_imports_anything(scenario):
    scenario(variables_before_torch)


def signals_for_every_process():
    with Cluster("cpu") as cluster:
        Path("stacks").mkdir()
        cluster.watch(600, Path.cwd() / "stacks", Path.cwd() / "logs")
        group = cluster.start(Bare, 2)
        (home,) = Path(os.environ["TMPDIR"]).glob("msrl-*/ray")
        assert stat.S_IMODE(home.parent.stat().st_mode) == 0o700
        for number, process in itertools.product(SCHEDULER_SIGNALS, record_processes()):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(2)
        assert group.call_all("terminate_a_child") == [-signal.SIGTERM] * 2

        # A request above the size of the object store, which both ranks read from one copy.
        from mindspeed_rl_port.cluster.ray_session import OBJECT_STORE_BYTES

        assert group.call_all("measure", bytes(OBJECT_STORE_BYTES + 1)) == [OBJECT_STORE_BYTES + 1] * 2

        group.call_all("write", "from Python", "from C")
        with pytest.raises(WorkerDiedError, match=r"(?s)^Rank 1 died.*rank_1\.log.*NVLS.*Aborted") as caught:
            group.call_all("abort", 1, "NCCL WARN cannot bind NVLS memory")
        assert not caught.value.may_be_memory and "out of memory" not in str(caught.value)
        assert Path("logs/rank_0.log").read_text().splitlines()[1:] == ["from Python 0", "from C 0"]


def test_a_private_cluster_outlives_a_schedulers_signals_and_keeps_its_ranks_output(scenario):
    scenario(signals_for_every_process)


def killed_controller():
    with Cluster("cpu") as cluster:
        cluster.start(Bare, 2)
        record_processes()
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_controller_leaves_nothing(scenario):
    scenario(killed_controller, exit_code=-signal.SIGKILL)


def guest():
    with Cluster("cpu") as cluster:
        assert cluster.start(Worker, 2).call_all("total", 1) == [(0, 2), (1, 2)]
        assert [child.name() for child in psutil.Process().children()] == [
            "sh"
        ]  # it guards the store's folder


def host():
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 2}'
    with ray_session():
        import ray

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


@contextmanager
def nodes_on_this_machine(*nodes):
    """A running cluster, on loopback like a private one, that RAY_ADDRESS names."""
    with ExitStack() as cleanup:
        variables = private_environment(cleanup)
        cleanup.enter_context(environment(variables))
        assert "ray" not in sys.modules  # it reads the loopback switch as it is imported
        import ray.cluster_utils

        Path(os.environ["TMPDIR"], "ray").mkdir(exist_ok=True)  # the head notes its address there
        cluster = ray.cluster_utils.Cluster()
        cleanup.callback(cluster.shutdown)  # so its processes end before their HOME goes
        cluster.add_node(include_dashboard=False, temp_dir=variables["HOME"] + "/ray", **nodes[0])
        for node in nodes[1:]:
            cluster.add_node(**node)
        with environment({"RAY_ADDRESS": cluster.address}):
            yield


class Located(Worker):
    def node(self):
        return sys.modules["ray"].get_runtime_context().get_node_id()


def nodes_of_three_gpus():
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    with nodes_on_this_machine(*[{"num_cpus": 3, "num_gpus": 3}] * 2), ray_session() as session:
        from mindspeed_rl_port.cluster.ray_group import RayGroup

        pairs = RankNeeds(together=2, environment={"HCCL_BUFFSIZE": "256"})
        with RayGroup(session, "cuda", Located, 4, needs=pairs) as group:  # packing alone gives 3 + 1
            record_processes()
            a, b, c, d = group.call_all("node")
            assert a == b != c == d
            given = [place["env"] for place in group.call_all("place")]
            devices = [int(env["LOCAL_RANK"]) for env in given]
            assert devices[0] < devices[1] and devices[2] < devices[3]
            assert {env["HCCL_BUFFSIZE"] for env in given} == {"256"}
        with pytest.raises(UserError, match="tensor parallelism needs 2 ranks on one node"):
            RayGroup(dataclasses.replace(session, resource_wait_s=5), "cuda", Located, 6, needs=pairs)


@pytest.mark.slow
def test_tensor_parallel_peers_share_a_node(scenario):
    scenario(nodes_of_three_gpus, news="6 GPU needed, 6 of 6 free on 2 node(s)")


def training_on_two_nodes():
    from mindspeed_rl_port.loops.launch import train
    from mindspeed_rl_port.run.quiet import quiet_libraries
    from mindspeed_rl_port.verify.compare import compare, ragged_batch
    from tests.support.recorded_run import read_rows, run_config
    from tests.support.tiny import GROUPS, VOCAB, actor_source

    quiet_libraries()
    config = run_config(Path.cwd(), "ray_grpo", run={"train_iters": 2}, cp=2)
    with nodes_on_this_machine({"num_cpus": 1}, {"num_cpus": 1}), Cluster("cpu") as cluster:
        checks = compare(config, actor_source(config), ragged_batch(GROUPS, VOCAB), cluster)
        assert checks and all(check.passed for check in checks)
        (slots,) = cluster._slots.values()
        assert len({slot.node_id for slot in slots}) == 2
        assert_on_loopback([psutil.Process(), *record_processes()])
        cluster.stop_groups()
        with redirect_stdout(None), redirect_stderr(None):
            train(config, cluster)
    rows = read_rows(Path("run/metrics.jsonl"))
    assert [row["iteration"] for row in rows] == [1, 2]
    assert all(row["actor/grad_norm"] > 0 and row["rollout/logprob_error"] < 1.0001 for row in rows)


@pytest.mark.slow
def test_context_parallelism_trains_across_two_nodes(scenario):
    scenario(training_on_two_nodes)


def a_signal_that_ends_a_running_cluster():
    from tests.support.recorded_run import run_config

    config = run_config(Path.cwd(), "sft", run={"train_iters": 10**6}, dp=2)
    Path("job.yaml").write_text(config.to_yaml())
    command = [
        sys.executable,
        "-m",
        "mindspeed_rl_port",
        "train",
        "--config-name",
        os.path.abspath("job.yaml"),
    ]
    os.environ["GRPC_VERBOSITY"] = "NONE"  # this process loses the cluster too
    with nodes_on_this_machine({"num_cpus": 2}):
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
            output = b""
            while b" 2/" not in output:
                line = run.stdout.readline()
                assert line, output
                output += line
            for process in sorted(record_processes(), key=lambda process: process.pid == run.pid):
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
            output += run.stdout.read()
        assert run.returncode == 128 + signal.SIGTERM, output


@pytest.mark.slow
def test_the_controller_does_not_wait_for_a_cluster_that_the_signal_ended(scenario):
    scenario(a_signal_that_ends_a_running_cluster)


@pytest.mark.parametrize("address", ["auto", "127.0.0.1", "ray://127.0.0.1:10001"])
def test_an_address_without_a_cluster_is_refused(address, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(UserError, match=f"RAY_ADDRESS={address}"), ray_session():
        pass


def samplers_beside_a_trainer():
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 4, "CPU": 8}'
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,5,6,7"
    with Cluster("cuda") as cluster:
        cluster.needs = RankNeeds(processes=4)
        trainer = cluster.start(Bare, 1)

        def start_sampler(devices):
            group = cluster.start(Bare, 1, whole_devices=devices)
            group.poll()
            ((_, visible, local_rank, threads),) = group.call_all("variables", *names)
            assert (local_rank, threads) == ("0", "2")
            return group, visible.split(",")

        names = "CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "OMP_NUM_THREADS"
        ((_, visible, local_rank, threads),) = trainer.call_all("variables", *names)
        (pair, two), (single, one) = start_sampler(2), start_sampler(1)
        assert threads == "2" and sorted([visible.split(",")[int(local_rank)], *two, *one]) == list("4567")
        record_processes()
        # vLLM's engine does not notice its parent's death, and would keep the devices.
        engines = [*pair.call_all("start_a_child"), *single.call_all("start_a_child")]
        with pytest.raises(WorkerDiedError):
            single.call_all("fail", "kill", b"")
        pair.begin("fail", [("hang", b"")])
        assert pair.poll(0.1) is None
        pair.kill()
        assert sorted(start_sampler(2)[1]) == sorted(two) and not survivors(engines)


@pytest.mark.slow
def test_a_sampler_has_whole_devices_and_its_successor_gets_them(scenario):
    scenario(samplers_beside_a_trainer)
