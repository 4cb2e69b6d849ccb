"""TensorBoard's curves, as its own reader sees them."""

import shutil
import sys
import threading
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.storage.run_folder import RunFolder
from mindspeed_rl_port.tracking.monitor import Monitor

# pytest's own hook for threads stands where the one that prints a traceback would.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def monitor(folder, note=pytest.fail, **rl):
    sections = {"megatron_training": {"load": "model", "data_path": "rows.jsonl"}, "rl_config": rl}
    return Monitor(config_from_dict(sections), folder, note)


def log(watching, *iterations):
    for iteration in iterations:
        watching.log(iteration, {"loss": iteration})


def curve(folder):
    points = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")
    return [(point.step, point.value) for point in points]


def test_a_resumed_run_takes_back_later_iterations(tmp_path):
    hook, threads = threading.excepthook, threading.active_count()
    with monitor(tmp_path) as watching:
        log(watching, 1, 2, 3)
        assert curve(tmp_path) == [(1, 1), (2, 2), (3, 3)]
    time.sleep(1)  # files are ordered by the second in their names
    with monitor(tmp_path) as watching:
        watching.log(2, {"loss": 20})
    assert curve(tmp_path) == [(1, 1), (2, 20)]
    assert (threading.excepthook, threading.active_count()) == (hook, threads)


def test_it_can_be_switched_off(tmp_path):
    with monitor(tmp_path, use_tensorboard=False) as watching:
        log(watching, 1)
    assert not (tmp_path / "tensorboard").exists()


def test_the_curves_move_aside_with_their_run(tmp_path):
    for iteration in (1, 2):
        with RunFolder(tmp_path, "", "never", tensorboard=True, note=print), monitor(tmp_path) as watching:
            log(watching, iteration)
    assert (curve(tmp_path / "previous/1"), curve(tmp_path)) == ([(1, 1)], [(2, 2)])


def test_a_deleted_or_blocked_folder_never_ends_a_run(tmp_path):
    folder, notes = tmp_path / "tensorboard", []
    with monitor(tmp_path, notes.append) as watching:
        log(watching, 1)
        shutil.rmtree(folder)
        log(watching, 2)
        assert (curve(tmp_path), notes) == ([(2, 2)], [])
        shutil.rmtree(folder)
        folder.touch()
        log(watching, 3, 4)
        folder.unlink()
        log(watching, 5)
    (note,) = notes
    assert "Cannot log to tensorboard/" in note and curve(tmp_path) == [(5, 5)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_a_note(tmp_path):
    notes = []
    with monitor(tmp_path, notes.append) as watching:
        log(watching, 1)
        (file,) = (tmp_path / "tensorboard").iterdir()
        file.unlink()
        file.symlink_to("/dev/full")
        watching.log(2, {f"metric_{number}": 0 for number in range(50)})  # more than the writer's queue holds
        file.unlink()
        log(watching, 3)
    (note,) = notes
    assert "the disk is full" in note and curve(tmp_path) == [(3, 3)]
