"""Async rewards, retries, and the two examples that call a service."""

import itertools
import math

import pytest

from mindspeed_rl_port.rewards.forms import Answer
from simulator.services import judge_by_length, run_code, serving
from tests.support.grading import graded, grader_of, rewards
from tests.support.paths import ROOT

JUDGE, CODE = f"{ROOT}/examples/llm_judge.py:judge", f"{ROOT}/examples/code_tests.py:passes_tests"
FUNCTIONS = """
import asyncio, collections, os, time

waiting, most, tries, everyone = 0, 0, collections.Counter(), asyncio.Event()

async def meet(response, label, row):
    global waiting, most
    waiting += 1
    most = max(most, waiting)
    if waiting == int(label):
        asyncio.get_running_loop().call_later(0.2, everyone.set)
    await everyone.wait()
    waiting -= 1
    return most

async def moody(response, label, row):
    await asyncio.sleep(600 if response == "late" else 0.1)
    if response == "block":
        time.sleep(600)
    if response == "die":
        os._exit(5)
    if response == "cancel":
        raise asyncio.CancelledError
    return 1

async def computes(response, label, row):
    await asyncio.sleep(0.05)
    time.sleep(float(response))
    await asyncio.sleep(0.05)
    return 1

def flaky(response, label, row):
    tries[response] += 1
    if tries[response] <= int(response):
        raise ConnectionError(f"try {tries[response]}")
    return tries[response]

def own_loop(response, label, row):
    return asyncio.run(moody(response, label, row))

hidden = lambda response, label, row: moody(response, label, row)

async def whole_group(completions, **kwargs):
    return [len(text) == max(map(len, completions)) for text in completions]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


@pytest.mark.parametrize(
    ("keys", "limit"), [({}, 128), ({"parallel": 5}, 5), ({"parallel": 1, "concurrency": 20}, 20)]
)
def test_as_many_async_calls_are_in_flight_as_the_limit_allows(file, keys, limit):
    assert set(rewards(graded([f"{file}:meet"], ["a"] * 150, str(limit), **keys))) == {limit}


@pytest.mark.parametrize(
    ("mood", "cause"),
    [("late", "within 2 s"), ("block", "within 2 s"), ("die", "exit code 5"), ("cancel", "CancelledError")],
)
def test_an_async_call_that_goes_wrong_fails_alone(file, mood, cause):
    grades = graded([f"{file}:moody"], ["fine", mood, "fine", "fine"], timeout=2)
    assert cause in grades.pop(1).cause
    assert rewards(grades) == [1, 1, 1]


def test_a_call_does_not_fail_for_the_time_that_others_blocked_its_process(file):
    assert (
        rewards(graded([f"{file}:computes"], ["0.2"] * 12, timeout=2, parallel=2, concurrency=12)) == [1] * 12
    )


def test_functions_that_are_async_in_other_ways(file):
    names = [f"{file}:{name}" for name in ("own_loop", "hidden", "whole_group")]
    assert rewards(graded(names, ["a", "bbb"], weight=[1, 2, 4])) == [3, 7]


def test_an_exception_is_tried_again_as_often_as_asked(file):
    grades = graded([f"{file}:flaky"], ["0", "2", "3"], retries=2, parallel=1)
    assert rewards(grades[:2]) == [1, 3] and "ConnectionError: try 3" in grades[2].cause
    assert "try 1" in graded([f"{file}:flaky"], ["1"])[0].cause


def replies(*texts):
    return [Answer(text, messages=[{"role": "assistant", "content": text}]) for text in texts]


def judged_by(service, monkeypatch, **keys):
    monkeypatch.setenv("JUDGE_URL", f"{service.url}/v1")
    monkeypatch.setenv("JUDGE_MODEL", "mock")
    return grader_of([JUDGE], **keys)


def test_a_judge_that_refuses_calls_loses_no_sample(monkeypatch):
    texts = ["x" * length for length in range(40)] + ["Score: 10"]
    with (
        serving(judge_by_length, seconds=0.05, refused_share=0.2) as service,
        judged_by(service, monkeypatch, retries=10, concurrency=8) as grader,
    ):
        grades = grader.grades(grader.submit(replies(*texts)))
    assert rewards(grades) == [len(text) % 11 / 10 for text in texts]
    assert service.refused > 0 and service.calls == len(texts) + service.refused
    assert 1 < service.most_in_flight <= 8


def test_a_judges_retry_after_is_read_and_a_stop_does_not_wait_for_it(monkeypatch):
    with serving(judge_by_length, refused_share=1) as service:
        service.retry_after = "3600"
        with judged_by(service, monkeypatch) as grader:
            (grade,) = grader.grades(grader.submit(replies("a")))
        assert "429" in grade.cause and "(llm_judge.py, line" in grade.cause
        assert grade.outcomes[JUDGE].retry_after == 3600
        looks = itertools.count()

        def stop_after_some_time():
            if service.calls > 1 and next(looks) == 5:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt), judged_by(service, monkeypatch, retries=3) as grader:
            grader.grades(grader.submit(replies("a")), stop_after_some_time)
        assert service.calls == 2


def test_code_is_paid_only_if_its_tests_ran_and_passed(monkeypatch):
    right, row = "```python\ndef add(a, b):\n    return a + b\n```", {"tests": ["assert add(1, 2) == 3"]}
    wrong, leaves = right.replace("+", "-"), "```python\nraise SystemExit(0)\n```"
    responses = [right, f"{wrong}\nOr rather:\n{right}", wrong, leaves, "3", f"<think>\n{right}"]
    with serving(run_code) as service:
        monkeypatch.setenv("SANDBOX_URL", f"{service.url}/run_code")
        grades = graded([CODE], responses, row=row)
        assert rewards(grades) == [1, 1, 0, 0, 0, 0]
        assert "AssertionError" in grades[2].outcomes[CODE].extras["stderr"]
        service.answer = lambda request: {"status": "SandboxError", "message": "no room"}
        (outage,) = graded([CODE], [right], row=row)
    assert math.isnan(outage.reward) and "no room" in outage.cause
