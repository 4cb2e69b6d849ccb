import pytest

from mindspeed_rl_port.cluster.launch import Cluster, ForkedCluster
from mindspeed_rl_port.errors import RunError
from tests.support.bare_worker import Bare

RAW = b"\x1b[31mred\x1b[0m \x1b]0;title\x07 \xff\xe2\x80\xae end\n"
AS_TEXT = r"red \x1b]0;title\x07 \xff\u202e end"


def watched(cluster, folder, timeout_s=600):
    cluster.watch(timeout_s, folder, folder / "logs")
    return cluster


def written(file):
    return [line for line in file.read_text().splitlines() if line and not line.startswith("--- msrl")]


@pytest.mark.parametrize("cluster", [ForkedCluster, lambda: Cluster("cpu")], ids=["forked", "in process"])
def test_a_log_holds_what_python_and_c_wrote_in_every_start(tmp_path, cluster, capfd):
    for start in ("first", "second"):
        with watched(cluster(), tmp_path) as workers:
            workers.start(Bare, 1).call_all("write", start, "native")
        print("the controller's")
    assert written(tmp_path / "logs/rank_0.log") == ["first 0", "native 0", "second 0", "native 0"]
    shown = capfd.readouterr().out
    assert shown.count("the controller's") == 2 and "native" not in shown


@pytest.mark.parametrize("how", ["raise", "kill", "exit", "hang"])
def test_the_end_of_a_failed_ranks_log_is_shown_as_text(tmp_path, how):
    with watched(ForkedCluster(), tmp_path, 3 if how == "hang" else 600) as cluster:
        group = cluster.start(Bare, 1)
        with pytest.raises(RunError) as caught:
            group.call_all("fail", how, RAW)
    assert str(caught.value).endswith(f"The end of {tmp_path}/logs/rank_0.log:\n  | {AS_TEXT}")


def test_it_is_shown_for_a_rank_in_this_process_too(tmp_path, capsys):
    with watched(Cluster("cpu"), tmp_path) as cluster, pytest.raises(ValueError, match="odd"):
        cluster.start(Bare, 1).call_all("fail", "raise", RAW)
    assert capsys.readouterr().err.endswith(f"  | {AS_TEXT}\n")
