import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rewards.forms import Answer
from tests.support.grading import grader_of, rewards, scores
from tests.support.paths import ROOT

REWARD = """
import os, pathlib, re, subprocess, sys, time

def reward(response, label, row):
    print("noise on standard output")
    if "pid_file" in row:
        pathlib.Path(row["pid_file"]).write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
    if response == "hang":
        re.match("(a+)+$", "a" * 99 + "b")  # Endless, and it holds the GIL.
    if response == "raise":
        raise ValueError("bad sample")
    if response == "die":
        os._exit(7)
    if response == "meet":
        pathlib.Path(row["folder"], label).touch()
        while len(os.listdir(row["folder"])) < 2:
            time.sleep(0.01)
        return 1
    special = {"nan": float("nan"), "inf": float("inf"), "none": None, "text": "1", "row": row.get("bonus")}
    return {**special, "torch": "torch" in sys.modules}.get(response, response == label)

def two_arguments(response, label):
    return 0
"""


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "mine.py").write_text(REWARD)
    return f"{tmp_path}/mine.py:reward"


def grade(grader, responses, row=None, check=lambda: None):
    return grader.grades(grader.submit([Answer(response, "18", row or {}) for response in responses]), check)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def are_gone(pids):
    return not any(psutil.pid_exists(int(pid)) for pid in pids.split())


def test_reward_is_the_weighted_sum(reward):
    with grader_of(["final_answer", reward], weight=[2.0, 0.5]) as grader:
        grades = grade(grader, ["18", "#### 18", "row", "torch"], {"bonus": 3})
    assert rewards(grades) == [2.5, 2.0, 1.5, 0.0]
    assert scores(grades, "final_answer") == [1, 1, 0, 0]
    assert scores(grades, reward) == [1, 0, 3, 0]
    assert not any(each.cause for each in grades)


def test_hangs_do_not_exhaust_the_pool_when_called_from_a_thread(reward):
    with grader_of([reward], parallel=2, timeout=1) as grader, ThreadPoolExecutor(1) as thread:
        grades = thread.submit(grade, grader, ["hang", "hang", "hang", "raise", "18"]).result()
        assert rewards(grade(grader, ["17", "18"])) == [0, 1]
    np.testing.assert_array_equal(rewards(grades), [np.nan] * 4 + [1])
    assert ["within 1 s" in each.cause for each in grades[:4]] == [True, True, True, False]
    assert grades[3].cause.endswith("raised ValueError: bad sample (mine.py, line 11)")


def test_a_failure_voids_the_sample_even_at_weight_zero(reward):
    with grader_of(["final_answer", reward], weight=[1.0, 0.0], parallel=1) as grader:
        grades = grade(grader, ["die", "nan", "inf", "text", "18"])
    np.testing.assert_array_equal(rewards(grades), [np.nan] * 4 + [1])
    assert scores(grades, "final_answer") == [0] * 4 + [1]
    causes = ["exit code 7", "returned nan", "returned inf", "returned '1'"]
    assert all(part in each.cause for part, each in zip(causes, grades[:4], strict=True))


def test_a_failure_score_stands_for_the_verifier_that_failed(reward):
    with grader_of([reward, "final_answer"], weight=[2.0, 1.0], failure_score=-0.25) as grader:
        grades = grade(grader, ["raise", "die", "none", "18"])
    assert rewards(grades) == [-0.5, -0.5, 0, 3]
    assert scores(grades, reward) == [-0.25, -0.25, None, 1]
    assert [bool(each.cause) for each in grades] == [True, True, False, False]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, np.nan), ({"failure_score": -1}, -1), ({"has_reward_model": True}, 0)]
)
def test_a_sample_to_which_nothing_applies_has_failed(reward, options, expected):
    with grader_of([reward], **options) as grader:
        (found,) = grade(grader, ["none"])
    np.testing.assert_equal(found.reward, expected)
    assert ("no verifier applies" in str(found.cause)) == (expected != 0)


def test_samples_are_graded_at_the_same_time(reward, tmp_path):
    (tmp_path / "meeting").mkdir()
    with grader_of([reward], parallel=2) as grader:
        calls = grader.submit([Answer("meet", label, {"folder": tmp_path / "meeting"}) for label in "ab"])
        assert rewards(grader.grades(calls)) == [1, 1]


def test_start_up_does_not_count_against_the_timeout(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(1.2)\n" + REWARD)
    with grader_of([f"{tmp_path}/slow.py:reward"], parallel=1, timeout=1) as grader:
        np.testing.assert_array_equal(rewards(grade(grader, ["die", "18"])), [np.nan, 1])


def test_a_hung_verifier_does_not_outlive_a_killed_trainer(reward, tmp_path):
    pid_file = tmp_path / "pid"
    script = tmp_path / "train.py"  # It has no __main__ guard, so importing it again would not end.
    script.write_text(
        "from tests.support.grading import Answer, grader_of\n"
        f"grader = grader_of([{reward!r}], timeout=600)\n"
        f"grader.grades(grader.submit([Answer('hang', row={{'pid_file': {str(pid_file)!r}}})]))"
    )
    root = str(ROOT)
    with subprocess.Popen([sys.executable, script], env={**os.environ, "PYTHONPATH": root}) as trainer:
        started = eventually(lambda: pid_file.exists() and pid_file.read_text())
        trainer.kill()
    assert started
    assert eventually(lambda: are_gone(started))


def test_a_hung_verifiers_own_children_end_with_it(reward, tmp_path):
    with grader_of([reward], timeout=2) as grader:
        assert "within 2 s" in grade(grader, ["hang"], {"pid_file": tmp_path / "pid"})[0].cause
        assert eventually(lambda: are_gone((tmp_path / "pid").read_text()))


def test_a_batch_that_is_given_up_leaves_nothing_for_the_next(reward, tmp_path):
    pid_file = tmp_path / "pid"

    def give_up():
        if pid_file.exists() and pid_file.read_text():
            raise KeyboardInterrupt

    with grader_of([reward], parallel=1, timeout=600) as grader:
        with pytest.raises(KeyboardInterrupt):
            grade(grader, ["hang"] * 9, {"pid_file": pid_file}, give_up)
        grader.cancel()
        assert eventually(lambda: are_gone(pid_file.read_text()))
        assert rewards(grade(grader, ["17", "18"])) == [0, 1]


def test_a_process_that_died_while_idle_fails_no_sample(reward, tmp_path):
    with grader_of([reward], parallel=1) as grader:
        grade(grader, ["18"], {"pid_file": tmp_path / "pid"})
        process = psutil.Process(int((tmp_path / "pid").read_text().split()[0]))
        process.kill()
        assert eventually(lambda: not process.is_running())
        assert rewards(grade(grader, ["18"])) == [1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("final_anser", "Unknown verifier"),
        ("{folder}/mine.py:missing", "no function 'missing'.*reward"),
        ("{folder}/mine.py:two_arguments", "three arguments"),
        ("{folder}/dies.py:reward", "exit code 3"),
    ],
)
def test_a_verifier_that_cannot_load_is_refused_at_once(reward, tmp_path, name, message):
    (tmp_path / "dies.py").write_text("import os\nos._exit(3)")
    with pytest.raises(UserError, match=message):
        grader_of([name.format(folder=tmp_path)])


def test_a_verifier_that_no_longer_loads_is_not_tried_for_every_sample(tmp_path):
    (tmp_path / "once.py").write_text(
        f"import os, pathlib\nloads = pathlib.Path({str(tmp_path)!r}, 'loads')\n"
        "with loads.open('a') as file:\n    file.write('x')\nassert loads.read_text() == 'x'\n"
        "def reward(response, label, row):\n    os._exit(1)\n"
    )
    with grader_of([f"{tmp_path}/once.py:reward"], parallel=1) as grader, pytest.raises(UserError):
        grade(grader, ["18"] * 40)
    assert len((tmp_path / "loads").read_text()) <= 3


def test_load_function_keeps_files_of_one_name_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"beside_{folder}.py").write_text(f"VALUE = {folder!r}")
        (tmp_path / folder / "loss.py").write_text(
            f"from beside_{folder} import VALUE\ndef f(): return VALUE"
        )
    assert [load_function(f"{tmp_path}/{folder}/loss.py:f")() for folder in "ab"] == ["a", "b"]
    assert load_function("os.path:join") is os.path.join


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("reward.py", "file.py:name"),
        ("{folder}/absent.py:f", "no file"),
        ("absent_package.rewards:f", "no module"),
        ("{folder}/broken.py:f", r"SyntaxError.*line 2"),
        ("os:sep", "no function"),
    ],
)
def test_load_function_explains_mistakes(tmp_path, monkeypatch, spec, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "broken.py").write_text("\ndef f(:")
    with pytest.raises(UserError, match=message):
        load_function(spec.format(folder=tmp_path))
