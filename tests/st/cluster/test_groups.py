import functools
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from mindspeed_rl_port.child import import_path
from mindspeed_rl_port.cluster.forked import ForkedGroup
from mindspeed_rl_port.cluster.launch import Cluster, ForkedCluster
from mindspeed_rl_port.cluster.local import LocalGroup
from mindspeed_rl_port.errors import RunError, UserError
from tests.support.bare_worker import Bare
from tests.support.gloo_worker import Worker
from tests.support.processes import survivors


def test_local_group_runs_here_and_can_be_opened_again(tmp_path):
    before = dict(os.environ)
    for _ in range(2):
        with LocalGroup(functools.partial(Worker, closed_in=tmp_path)) as group:
            assert group.call_all("total", 3) == [(0, 3)]
            (place,) = group.call_all("place")
            assert (place["pid"], place["env"]["LOCAL_RANK"]) == (os.getpid(), "0")
            with pytest.raises(KeyError):
                group.call_all("fail", 0, KeyError("x"))
        (tmp_path / "0").unlink()
    assert dict(os.environ) == before


def test_local_group_opens_after_one_that_failed_to_start():
    with pytest.raises(UserError):
        LocalGroup(functools.partial(Worker, refuse_on=0))
    with LocalGroup(Worker) as group:
        assert group.call_all("total", 1) == [(0, 1)]


def test_forked_ranks_run_together_and_leave_nothing(tmp_path, monkeypatch):
    ForkedGroup(Worker, 1).close()
    monkeypatch.setenv("SET_AFTER_THE_FIRST_GROUP", "yes")
    with ForkedGroup(functools.partial(Worker, closed_in=tmp_path), 8) as group:
        assert group.call("total", [(rank,) for rank in range(8)]) == [(rank, 28) for rank in range(8)]
        places = group.call_all("place")
    group.close()
    assert [place["env"]["LOCAL_RANK"] for place in places] == list("01234567")
    assert {(place["threads"], place["env"]["SET_AFTER_THE_FIRST_GROUP"]) for place in places} == {(1, "yes")}
    assert sorted(path.name for path in tmp_path.iterdir()) == list("01234567")
    assert not survivors([place["pid"] for place in places], patience_s=0)
    assert not Path(places[0]["init_method"].removeprefix("file://")).parent.exists()


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (UserError("bad row"), UserError, "^bad row$"),
        (RunError("disk full"), RunError, "^disk full$"),
        (ValueError("odd"), RunError, r"(?s)^Rank 2 failed:\nTraceback.*in fail.*ValueError: odd$"),
        (None, RunError, r"^Rank 2 died: killed by SIGKILL\.$"),
    ],
)
def test_the_root_error_is_raised_while_peers_wait_in_a_collective(error, kind, message):
    with ForkedGroup(Worker, 3) as group:
        pids = [place["pid"] for place in group.call_all("place")]
        with pytest.raises(kind, match=message):
            group.call_all("fail", 2, error)
    assert not survivors(pids, patience_s=0)


class Share(list):
    pickled = 0

    def __reduce__(self):
        self.pickled += 1
        return list, (self[:],)


def test_a_share_is_pickled_once_for_all_of_its_ranks():
    first, second = Share("a"), Share("bc")
    with ForkedGroup(Bare, 4) as group:
        assert group.call("measure", [(first,), (second,), (first,), (second,)]) == [1, 2, 1, 2]
    assert (first.pickled, second.pickled) == (1, 1)


def test_a_lost_peer_is_reported_only_when_no_other_cause_turns_up():
    lost = RuntimeError("Connection closed by peer")
    with ForkedGroup(Worker, 2) as group, pytest.raises(UserError, match="the cause"):
        group.call("fail", [(0, lost), (1, UserError("the cause"))])
    with ForkedGroup(Worker, 1) as group, pytest.raises(RunError, match="closed by peer"):
        group.call_all("fail", 0, lost)


def test_an_error_in_the_factory_is_raised():
    with pytest.raises(UserError, match="no such model"):
        ForkedGroup(functools.partial(Worker, refuse_on=1), 2)


def test_a_call_past_its_timeout_names_the_late_ranks():
    with ForkedGroup(Worker, 2, timeout_s=2) as group, pytest.raises(RunError, match=r"\[1\].*`sleep`"):
        group.call("sleep", [(0,), (600,)])


def test_forked_ranks_and_their_server_see_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with ForkedGroup(Worker, 1) as group:
        (place,) = group.call_all("place")
        server = psutil.Process(place["pid"]).parent()
        assert place["env"]["CUDA_VISIBLE_DEVICES"] == server.environ()["CUDA_VISIBLE_DEVICES"] == ""


def test_a_cluster_runs_one_rank_here_and_closes_it(tmp_path):
    with Cluster("cpu") as cluster:
        group = cluster.start(functools.partial(Worker, closed_in=tmp_path), 1)
        assert group.call_all("place")[0]["pid"] == os.getpid()
    assert (tmp_path / "0").exists()


def test_a_forked_cluster_ends_all_its_groups_after_an_exception():
    with pytest.raises(KeyError), ForkedCluster() as cluster:
        first = cluster.start(Worker, 1)
        second = cluster.start(Worker, 2, share_with=first)
        pids = [place["pid"] for group in (first, second) for place in group.call_all("place")]
        raise KeyError
    assert len({*pids, os.getpid()}) == 4
    assert not survivors(pids, patience_s=0)


@pytest.mark.slow
def test_busy_ranks_end_with_a_killed_parent(tmp_path):
    script = """
from mindspeed_rl_port.cluster.forked import ForkedGroup
from tests.support.gloo_worker import Worker
group = ForkedGroup(Worker, 2)
print(*[place["pid"] for place in group.call_all("place")], flush=True)
group.call_all("sleep", 600)
"""
    env = {**os.environ, "PYTHONPATH": import_path(), "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=env) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        parent.kill()
    assert len(pids) == 2
    assert not survivors(pids)
