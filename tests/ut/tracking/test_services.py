"""SwanLab against a stand-in with the habits of its release 0.10.7, and trackers that break."""

import signal
import sys

import pytest

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.errors import RunError, Stopped, UserError
from mindspeed_rl_port.run.stopping import Stopping
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.tracking.report import Report


class SwanLab:
    reachable = True
    Settings = dict

    def init(self, *, on_online_error="offline", settings=None, **others):
        if not self.reachable and on_online_error == "raise":
            raise RuntimeError("no route")
        self.captures_terminal = (settings or {}).get("terminal", {}).get("proxy_type", "all") != "none"
        self.state, self.error, self.steps = "running", None, []
        self._handler = signal.signal(signal.SIGINT, self._on_ctrl_c)

    def log(self, data, step):
        if self.state == "running":
            self.steps.append(step)

    def finish(self, state="success", error=None):
        if self.state == "running":
            self.state, self.error = state, error
            signal.signal(signal.SIGINT, self._handler)

    def _on_ctrl_c(self, number, frame):
        self.finish("aborted")
        self._handler(number, frame)


@pytest.fixture
def swanlab(monkeypatch):
    monkeypatch.setitem(sys.modules, "swanlab", library := SwanLab())
    return library


def monitor(folder, note=print, **options):
    run = {"load": "model", "data_path": "rows.jsonl", "train_iters": 9}
    config = config_from_dict({"megatron_training": run, "rl_config": {"use_swanlab": True}})
    return Monitor(config, folder, note, **options)


def test_a_whole_run_is_a_success_and_keeps_its_terminal(tmp_path, swanlab):
    with monitor(tmp_path):
        assert not swanlab.captures_terminal
    assert swanlab.state == "success"


@pytest.mark.parametrize(
    ("error", "state"), [(RunError("Rank 1 died"), "crashed"), (Stopped(signal.SIGTERM), "aborted")]
)
def test_another_end_is_recorded_with_its_cause(tmp_path, swanlab, error, state):
    with pytest.raises(type(error)), monitor(tmp_path):
        raise error
    assert swanlab.state == state and str(error) in swanlab.error


def test_the_iteration_that_ctrl_c_finishes_is_logged(tmp_path, swanlab):
    with Stopping(None) as stopping, monitor(tmp_path) as watching, stopping.deferred():
        signal.raise_signal(signal.SIGINT)
        watching.log(1, {"actor/loss": 1.0})
    assert (swanlab.steps, stopping.signal) == ([1], signal.SIGINT)


def test_an_unreachable_server_refuses_a_launch_but_does_not_end_a_run(tmp_path, swanlab):
    swanlab.reachable = False
    with pytest.raises(UserError, match="Cannot start swanlab: no route"):
        monitor(tmp_path)
    notes = []
    with monitor(tmp_path, notes.append, restarted=True) as watching:
        watching.log(1, {"actor/loss": 1.0})
    assert notes[0].endswith("Training goes on without swanlab.")


@pytest.mark.parametrize("part", ["__init__", "add", "write"])
def test_a_broken_report_is_a_note(tmp_path, swanlab, monkeypatch, part):
    monkeypatch.setattr(Report, part, lambda *_: 1 / 0)
    notes = []
    with monitor(tmp_path, notes.append) as watching:
        for iteration in (1, 2):
            watching.log(iteration, {"actor/loss": 1.0})
    assert len(notes) == 1 and "report.html: division by zero" in notes[0]
    assert swanlab.steps == [1, 2]
