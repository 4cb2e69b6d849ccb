import io
import sys
import time

import pytest

from mindspeed_rl_port.tracking.display import Display
from mindspeed_rl_port.tracking.timer import PhaseTimer

HEADERS = ("Prompt", "Response", "Reward")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def test_piped_output_is_one_plain_line_an_iteration(capsys):
    step = {"actor/loss": 0.25, "actor/grad_norm": 1.5, "timing/all": 30.0, "timing/update": 20.0}
    policy = {"grpo/score/mean": 0.5, "response_length/mean": 4.0, "reward/failed": 2, "timing/adv": 0.001}
    with Display(200) as display:
        display.phase("rollout")
        display.iteration(0, {"eval/score": 0.5, "timing/eval": 99.0})
        display.iteration(1, step | policy)
        display.iteration(2, step | {"eval/loss": 2.0, "timing/eval": 10.0})
    assert capsys.readouterr().out.splitlines() == [
        "  0/200  eval score 0.500  +99.0s eval",
        "  1/200  reward 0.500  length 4.0  grad 1.5  failed 2  30.0s (update 20.0)  ETA 1:39:30",
        "  2/200  loss 0.2500  grad 1.5  eval loss 2.000  30.0s (update 20.0) +10.0s eval  ETA 1:55:30",
    ]


def test_a_stale_run_shows_its_staleness_and_effective_sample_size(capsys):
    Display(1).iteration(1, {"grpo/score/mean": 0.5, "staleness/mean": 1.24, "importance/ess": 0.97})
    assert capsys.readouterr().out == "1/1  reward 0.500  staleness 1.2  ESS 97%\n"


@pytest.mark.parametrize("terminal", [False, True])
def test_model_text_stays_text(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    text = "[/b]:smile:\x1b]0;x\x07\r\u202e"
    with Display(1) as display:
        display.note(text)
        display.table("Samples", HEADERS, [(text, text, 1.0)])
        display.table(
            "Both", (*HEADERS, "After", "Reward"), [("2 or 3?", text, 0.0, "long " * 500 + "END", 1.0)]
        )
    shown = capsys.readouterr().out
    assert shown.count(r"[/b]:smile:\x1b]0;x\x07\r\u202e") == 4
    assert "END" in shown
    assert shown.count("long") < 60
    assert ("\x1b" in shown) == terminal


def test_text_that_the_output_cannot_encode_is_escaped(monkeypatch):
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, encoding="ascii"))
    Display(1).table("Samples", HEADERS, [("十", "18", 1.0)])
    assert output.getvalue() == b"Samples\n  Prompt: \\u5341 | Response: 18 | Reward: 1\n"


def test_the_timer_adds_up_each_phase_until_it_is_popped(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 1, 3, 4, 7, 10]).__next__)
    phases = []
    timer = PhaseTimer(phases.append)
    for phase in ("rollout", "rollout", "eval"):
        with timer(phase), timer("inner"):
            pass
    monkeypatch.undo()
    assert timer.pop() == {"timing/rollout": 2, "timing/eval": 3}
    assert timer.pop() == {}
    assert phases == ["rollout", "rollout", "eval"]


def test_a_process_without_stdout_shows_nothing(monkeypatch, capfd):
    monkeypatch.setattr("sys.stdout", None)
    with Display(1) as display:
        display.note("unseen")
    assert capfd.readouterr() == ("", "")


def test_an_agents_line_has_its_turns_and_any_tool_errors(capsys):
    agent = {"grpo/score/mean": 0.5, "turns/mean": 2.25, "eval/turns": 2.0, "eval/tool_calls": 1.0}
    with Display(2) as display:
        display.iteration(1, agent | {"tool_errors/ratio": 0.25})
        display.iteration(2, agent | {"tool_errors/ratio": 0.0})
    assert capsys.readouterr().out.splitlines() == [
        "1/2  reward 0.500  turns 2.2  tool errors 25%",
        "2/2  reward 0.500  turns 2.2",
    ]
