import json
import math

import numpy
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.tracking.run_folder import MARKER, RunFolder


def run(path, name="first", resume="auto", **options):
    with RunFolder(path, f"name: {name}\n", resume, tensorboard=True, **options) as folder:
        folder.log_metrics(1, {"actor/loss": 0.5})
        folder.log_rollouts(1, [{"response": name}])
        folder.hf_path.mkdir()
        (folder.hf_path / "model.safetensors").write_text(name)
    return folder


def files(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def read_lines(file):
    return [json.loads(line, parse_constant=pytest.fail) for line in file.read_text("utf-8").splitlines()]


def test_metrics_are_strict_json_and_readable_during_the_run(tmp_path):
    with RunFolder(tmp_path / "a" / "b", "seed: 1\n", "auto", tensorboard=True) as folder:
        folder.log_metrics(0, {"eval/score": numpy.float32(0.5)})
        folder.log_metrics(1, {"eval/score": 0.75, "actor/loss": math.nan, "kl": -math.inf, "ranks": 2})
        assert read_lines(folder.path / "metrics.jsonl") == [
            {"iteration": 0, "eval/score": 0.5},
            {"iteration": 1, "eval/score": 0.75, "actor/loss": None, "kl": None, "ranks": 2},
        ]
        curve = EventAccumulator(str(folder.path / "tensorboard")).Reload().Scalars("train/eval/score")
        assert [(point.step, point.value) for point in curve] == [(0, 0.5), (1, 0.75)]
    assert (folder.path / "config.yaml").read_text() == "seed: 1\n"
    assert folder.notices == []


def test_rollouts_keep_any_text_on_one_line(tmp_path):
    text = "十八\n\u2028\x85\x1b\ud83d"
    with RunFolder(tmp_path, "", "auto", tensorboard=False) as folder:
        folder.log_rollouts(12, iter([{"response": text, "response_ids": [1, 2], "reward": math.nan}]))
    rows = read_lines(tmp_path / "rollouts" / "iter_0000012.jsonl")
    assert rows == [{"response": text, "response_ids": [1, 2], "reward": None}]
    assert not (tmp_path / "tensorboard").exists()


@pytest.mark.parametrize("resume", ["auto", "never"])
def test_earlier_runs_move_aside_whole_and_other_files_stay(tmp_path, resume):
    run(tmp_path)
    first = files(tmp_path)
    foreign = ["notes.txt", "rollouts/notes.txt", "tensorboard/events.out.tfevents.1.other"]
    for name in foreign:
        (tmp_path / name).write_text("mine")
    (notice,) = run(tmp_path, "second", resume).notices
    run(tmp_path, "third", resume)
    assert str(tmp_path / "previous" / "1") in notice
    assert files(tmp_path / "previous" / "1") == first
    assert (tmp_path / "previous" / "2" / "hf" / "model.safetensors").read_text() == "second"
    assert len(read_lines(tmp_path / "metrics.jsonl")) == 1
    assert [(tmp_path / name).read_text() for name in foreign] == ["mine"] * 3


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "hf/x", "rollouts/iter_0000001.jsonl"])
def test_a_foreign_file_in_our_place_is_refused_and_nothing_changes(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="was not written by a run"):
        run(tmp_path)
    assert files(tmp_path) == {name: b"mine"}


def test_weights_put_beside_a_run_that_exported_none_are_foreign(tmp_path):
    RunFolder(tmp_path, "", "auto", tensorboard=False)
    (tmp_path / "hf").mkdir()
    with pytest.raises(UserError, match="hf was not written by a run"):
        run(tmp_path)


@pytest.mark.parametrize("load", [".", "hf"])
def test_the_weights_being_loaded_are_not_moved(tmp_path, load):
    run(tmp_path, keep=[tmp_path / load])
    before = files(tmp_path)
    with pytest.raises(UserError, match="would move aside"):
        run(tmp_path, keep=[tmp_path / "elsewhere", tmp_path / load])
    assert files(tmp_path) == before


def test_a_run_may_be_saved_twice_inside_the_model_that_it_loads(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    run(tmp_path, keep=[tmp_path])
    assert run(tmp_path, keep=[tmp_path]).notices
    assert (tmp_path / "config.json").read_text() == "{}"


def test_a_folder_of_format_1_opens(tmp_path):
    (tmp_path / ".msrl-run.json").write_text('{"format": 1, "written": ["config", "metrics"]}')
    (tmp_path / "config.yaml").write_text("old")
    run(tmp_path)
    assert (tmp_path / "previous" / "1" / "config.yaml").read_text() == "old"


@pytest.mark.parametrize(("marker", "message"), [('{"format": 99}', "newer release"), ("[", "damaged")])
def test_a_marker_that_cannot_be_read_is_refused(tmp_path, marker, message):
    (tmp_path / MARKER).write_text(marker)
    with pytest.raises(UserError, match=message):
        run(tmp_path)


def test_an_unwritable_path_is_a_user_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write the run folder"):
        run(tmp_path / "file" / "run")
