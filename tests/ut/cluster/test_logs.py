import pytest

from mindspeed_rl_port.cluster.launch import Cluster, ForkedCluster
from mindspeed_rl_port.cluster.logs import may_have_run_out_of_memory, tail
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


def test_long_stacks_do_not_hide_the_cause(tmp_path):
    native = [f"frame #{n}: c10d::ProcessGroupNCCL + 0x{n} (libtorch.so)" for n in range(60)]
    python = [f'  File "model.py", line {n} in forward' for n in range(100)]
    lines = ["Watchdog caught a timeout", *native, "Fatal Python error: Aborted", *python, "x" * 5000]
    (tmp_path / "log").write_text("\n".join(lines))
    shown = tail(tmp_path / "log")
    assert shown[:-1] == [lines[0], *native[:3], "  ...", "Fatal Python error: Aborted", *python[:3], "  ..."]
    assert len(shown[-1]) < 500
    assert tail(tmp_path / "deleted") == []


@pytest.mark.parametrize(
    ("text", "suspected"),
    [
        ("", True),
        ("Failed to import an extra\nloading\nloaded\nsampling\n", True),
        (
            "terminate called after throwing an instance of 'std::bad_alloc'\nFatal Python error: Aborted\n",
            True,
        ),
        ("NCCL WARN Cuda failure 2 'out of memory'\n", True),
        ("NCCL WARN NET/IB: no device found\n", False),
        ("[ERROR] HCCL: EI0006 getting socket times out\n", False),
        ("Fatal Python error: Segmentation fault\n1\n2\n3\n4\n", False),
    ],
)
def test_memory_is_suspected_unless_the_log_names_another_cause(tmp_path, text, suspected):
    (tmp_path / "log").write_text(text)
    assert may_have_run_out_of_memory(tmp_path / "log") == suspected
