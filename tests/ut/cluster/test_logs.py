import pytest

from mindspeed_rl_port.cluster.logs import may_have_run_out_of_memory, tail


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
