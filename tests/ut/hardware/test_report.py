"""`make test-gpu` goes on past whatever a case does, and `make wheelhouse` takes what a machine lacks."""

import subprocess
import sys

import pytest

from tests.hardware.wheelhouse import missing, read_installed
from tests.support.paths import ROOT

CASES = """
import os, signal, time
import pytest

pytestmark = pytest.mark.gpu

def test_fails(record_property):
    record_property("peak", "3 GiB")
    os.write(2, b"a native library's last words")
    assert 1 + 1 == 3

def test_crashes():
    os.kill(os.getpid(), signal.SIGSEGV)

def test_hangs():
    time.sleep(600)

def test_hangs_no_more():
    assert time.time()

def test_skips():
    pytest.skip("needs 4 devices")
"""


def report_of(tmp_path, cases, *options, doctor="print('all is well')"):
    """The folder's own mindspeed_rl_port.py stands in for `msrl doctor`."""
    (tmp_path / "test_cases.py").write_text(cases)
    (tmp_path / "mindspeed_rl_port.py").write_text(doctor)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    command = [sys.executable, "-m", "tests.hardware", "cuda", "test_cases.py", *options]
    status = subprocess.run(command, cwd=tmp_path).returncode
    text = (tmp_path / "gpu-report.txt").read_text()
    lines = text.partition("== Results ==\n")[2].partition("\n\n")[0].splitlines()
    return status, {line[17:].removeprefix("test_cases.py::"): line[:8].strip() for line in lines}, text


def test_one_file_holds_every_result_after_a_failure_a_crash_and_a_hang(tmp_path):
    status, results, text = report_of(tmp_path, CASES, "--case-seconds=20", doctor="import os; os.abort()")
    assert status == 1
    assert results == {
        "doctor": "crashed",
        "test_fails": "failed",
        "test_crashes": "crashed",
        "test_hangs": "hung",
        "test_hangs_no_more": "passed",
        "test_skips (needs 4 devices)": "skipped",
    }
    for evidence in (
        "(1 + 1) == 3",
        "last words",
        "Segmentation fault",
        " in test_hangs",
        "peak: 3 GiB",
        "pytest==",
    ):
        assert evidence in text


@pytest.mark.parametrize(
    ("cases", "options", "expected"),
    [
        ("import no_such_library", [], {"pytest itself": "failed"}),
        (CASES, ["--minutes=0"], {"test_hangs_no_more": "not run"}),
    ],
    ids=["no case loads", "no time is left"],
)
def test_cases_that_did_not_run_are_no_success(tmp_path, cases, options, expected):
    status, results, text = report_of(tmp_path, cases, *options)
    assert status == 1 and "FAILED" in text
    assert results.items() >= ({"doctor": "passed"} | expected).items()


def test_the_wheelhouse_leaves_out_torch_ray_and_what_will_do():
    everything = missing({}, "x86_64")
    assert {"pytest", "megatron-core", "pyarrow", "tokenizers", "antlr4-python3-runtime"} <= everything
    assert everything.isdisjoint({"torch", "ray", "msgpack", "trl"})
    installed = read_installed("Package Version\n-------\nPyArrow 20.0\n\ntransformers==4.57.0\nrich\n")
    assert everything - missing(installed, "x86_64") >= {"pyarrow", "rich"}
    assert "transformers" in missing(installed, "x86_64")
