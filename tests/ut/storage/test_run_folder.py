import errno
import fcntl
import json
import math
import os
import shutil
import subprocess
import sys

import numpy
import pytest

from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.storage.lock import LOCK
from mindspeed_rl_port.storage.ownership import MARKER
from mindspeed_rl_port.storage.run_folder import RunFolder


def opened(path, config="", resume="auto", note=print, **options):
    return RunFolder(path, config, resume, tensorboard=True, note=note, **options)


def run(path, name="first", resume="auto", **options):
    """Returns its notes."""
    notes = []
    with opened(path, f"name: {name}\n", resume, notes.append, **options) as folder:
        folder.log_metrics(1, {"actor/loss": 0.5})
        folder.log_samples("rollouts", 1, [{"response": name}])
        with folder.replacing_weights(1) as draft:
            (draft / "model.safetensors").write_text(name)
    return notes


def files(path):
    found = [file for file in path.rglob("*") if file.is_file() and file.name != LOCK]
    return {str(file.relative_to(path)): file.read_bytes() for file in found}


def save(folder, iteration, score=None, keep=2):
    with folder.draft_checkpoint() as draft:
        (draft / "weights").write_text("four")
        folder.publish(draft, iteration, score, {}, keep)


def saved(path):
    return sorted(entry.name for entry in (path / "checkpoints").iterdir())


def read_lines(file):
    return [json.loads(line, parse_constant=pytest.fail) for line in file.read_text("utf-8").splitlines()]


def test_metrics_are_strict_json_and_readable_during_the_run(tmp_path):
    with opened(tmp_path / "a" / "b", "seed: 1\n", note=pytest.fail) as folder:
        folder.log_metrics(0, {"eval/score": numpy.float32(0.5)})
        folder.log_metrics(1, {"eval/score": 0.75, "actor/loss": math.nan, "kl": -math.inf, "ranks": 2})
        assert read_lines(folder.path / "metrics.jsonl") == [
            {"iteration": 0, "eval/score": 0.5},
            {"iteration": 1, "eval/score": 0.75, "actor/loss": None, "kl": None, "ranks": 2},
        ]
    assert (folder.path / "config.yaml").read_text() == "seed: 1\n"


def test_rollouts_keep_any_text_on_one_line(tmp_path):
    text = "十八\n\u2028\x85\x1b\ud83d"
    with opened(tmp_path) as folder:
        folder.log_samples(
            "rollouts", 12, iter([{"response": text, "response_ids": [1, 2], "reward": math.nan}])
        )
    rows = read_lines(tmp_path / "rollouts" / "iter_0000012.jsonl")
    assert rows == [{"response": text, "response_ids": [1, 2], "reward": None}]


@pytest.mark.parametrize("resume", ["auto", "never"])
def test_earlier_runs_move_aside_whole_and_other_files_stay(tmp_path, resume):
    run(tmp_path)
    first = files(tmp_path)
    foreign = ["notes.txt", "rollouts/notes.txt", "tensorboard/events.out.tfevents.1.other"]
    (tmp_path / "tensorboard").mkdir()
    for name in foreign:
        (tmp_path / name).write_text("mine")
    (notice,) = run(tmp_path, "second", resume)
    run(tmp_path, "third", resume)
    assert str(tmp_path / "previous" / "1") in notice
    assert files(tmp_path / "previous" / "1") == first
    assert (tmp_path / "previous" / "2" / "hf" / "model.safetensors").read_text() == "second"
    assert len(read_lines(tmp_path / "metrics.jsonl")) == 1
    assert [(tmp_path / name).read_text() for name in foreign] == ["mine"] * 3


@pytest.mark.parametrize(
    "name",
    [
        "config.yaml",
        "metrics.jsonl",
        "hf/x",
        "report.html",
        "checkpoints/iter_0000001/x",
        "rollouts/iter_0000001.jsonl",
    ],
)
def test_a_foreign_file_in_our_place_is_refused_and_nothing_changes(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="was not written by a run"):
        run(tmp_path)
    assert files(tmp_path) == {name: b"mine"}


def test_weights_put_beside_a_run_that_exported_none_are_foreign(tmp_path):
    with opened(tmp_path):
        pass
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
    assert run(tmp_path, keep=[tmp_path])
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


def test_resuming_takes_back_what_was_logged_after_the_checkpoint(tmp_path):
    with opened(tmp_path) as folder:
        for iteration in (1, 2, 3):
            folder.log_metrics(iteration, {"loss": iteration})
            folder.log_samples("rollouts", iteration, [{"response": "old"}])
            if iteration == 1:
                save(folder, 1)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 1')  # of 1x, cut short
    with opened(tmp_path) as folder:
        assert folder.checkpoint.iteration == 1
        folder.log_metrics(2, {"loss": 20})
    assert [row["loss"] for row in read_lines(tmp_path / "metrics.jsonl")] == [1, 20]
    assert [file.name for file in (tmp_path / "rollouts").iterdir()] == ["iter_0000001.jsonl"]


def test_the_last_and_the_best_are_kept_across_runs(tmp_path):
    for iteration, score in enumerate([-2.0, -1.0, None, -1.0, -3.0], 1):
        with opened(tmp_path) as folder:
            save(folder, iteration, score)
    assert saved(tmp_path) == ["iter_0000002", "iter_0000004", "iter_0000005"]
    run(tmp_path, resume="never")
    assert (saved(tmp_path), len(saved(tmp_path / "previous" / "1"))) == ([], 3)


def test_a_damaged_checkpoint_is_left_out_and_never_removed(tmp_path):
    with opened(tmp_path) as folder:
        save(folder, 1)
        save(folder, 2)
    (tmp_path / "checkpoints/iter_0000002/weights").write_text("cut")
    notes = []
    with opened(tmp_path, note=notes.append) as folder:
        assert folder.checkpoint.iteration == 1
        assert "weights has 3 bytes, not 4" in notes[0]
        save(folder, 2, keep=1)
    assert saved(tmp_path) == ["iter_0000002", "iter_0000002.damaged1"]
    (tmp_path / "checkpoints/iter_0000002/trainer.json").unlink()
    with pytest.raises(UserError, match="no other to resume from"):
        run(tmp_path)
    (tmp_path / "checkpoints/iter_0000002/trainer.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="newer release"):
        run(tmp_path)


def test_a_checkpoint_saved_before_its_evaluation_is_amended_in_place(tmp_path):
    with opened(tmp_path) as folder:
        save(folder, 1, score=0.1)
        for iteration in (1, 2):
            folder.log_metrics(iteration, {"loss": iteration})
        with folder.draft_checkpoint() as draft:
            folder.publish(draft, 2, None, {"trainer": {"unfinished": {}}, "origins": "kept"}, keep=1)
    with opened(tmp_path) as folder:
        assert folder.checkpoint.unfinished and len(read_lines(tmp_path / "metrics.jsonl")) == 1
        amended = folder.amend(0.5, {"position": 8}, keep=1)
    assert (amended.score, amended.state) == (0.5, {"trainer": {"position": 8}, "origins": "kept"})
    assert saved(tmp_path) == ["iter_0000002"]


def test_rollouts_that_are_deleted_or_blocked_never_end_a_run(tmp_path):
    def log(*iterations):
        for iteration in iterations:
            folder.log_samples("rollouts", iteration, [{"response": "text"}])

    rollouts, notes = tmp_path / "rollouts", []
    with opened(tmp_path, note=notes.append) as folder:
        log(1)
        shutil.rmtree(rollouts)
        log(2)
        assert len(list(rollouts.iterdir())) == 1 and not notes
        shutil.rmtree(rollouts)
        rollouts.touch()
        log(3, 4)
        rollouts.unlink()
        log(5)
    (note,) = notes
    assert f"Cannot write to {rollouts}" in note and (rollouts / "iter_0000005.jsonl").exists()


def test_a_run_saves_though_its_config_and_metrics_were_deleted(tmp_path):
    with opened(tmp_path, "seed: 1\n") as folder:
        (tmp_path / "config.yaml").unlink()
        (tmp_path / "metrics.jsonl").unlink()
        save(folder, 1)
    assert (tmp_path / "checkpoints/iter_0000001/config.yaml").read_text() == "seed: 1\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_named(tmp_path):
    with opened(tmp_path) as folder:
        (tmp_path / "metrics.jsonl").unlink()
        (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
        with pytest.raises(RunError, match="the disk is full"):
            folder.log_metrics(1, {"loss": 1})
    (tmp_path / "metrics.jsonl").unlink()
    (tmp_path / f"{MARKER}.tmp").symlink_to("/dev/full")
    with pytest.raises(UserError, match="the disk is full"):
        run(tmp_path)


def copy_of_a_run(tmp_path):
    with opened(tmp_path / "run", "name: first\n") as folder:
        for iteration in (1, 2):
            folder.log_metrics(iteration, {"loss": iteration})
            folder.log_samples("rollouts", iteration, [{"response": "old"}])
        with folder.draft_checkpoint() as draft:
            (draft / "actor").mkdir()
            (draft / "actor/.metadata").write_text("places")
            folder.publish(draft, 1, None, {}, 2)
    subprocess.run("mkdir new && cp -r run/* new/", shell=True, cwd=tmp_path, check=True)
    return tmp_path / "new"


def test_a_copy_without_hidden_files_resumes(tmp_path):
    new = copy_of_a_run(tmp_path)
    for _ in range(2):
        with opened(new, "name: second\n", note=pytest.fail) as folder:
            assert folder.checkpoint.iteration == 1
            folder.log_metrics(2, {"loss": 20})
    assert [row["loss"] for row in read_lines(new / "metrics.jsonl")] == [1, 20]
    assert not (new / "previous").exists()


@pytest.mark.parametrize("resume", ["auto", "never"])
def test_such_a_copy_loses_nothing_that_may_be_the_users(tmp_path, resume):
    new = copy_of_a_run(tmp_path)
    (new / "config.yaml").write_text("edited")
    (new / "hf").mkdir()
    (new / "hf/model.safetensors").write_text("mine")
    run(new, resume=resume)
    assert (new / "previous/1/config.yaml").read_text() == "edited"
    assert (new / "previous/1/hf/model.safetensors").read_text() == "mine"


def test_a_copy_without_the_checkpoints_own_hidden_file_is_told_so(tmp_path):
    new = copy_of_a_run(tmp_path)
    (new / "checkpoints/iter_0000001/actor/.metadata").unlink()
    before = files(new)
    with pytest.raises(UserError, match=r"actor/\.metadata is missing: a copy with `\*` leaves out"):
        run(new)
    assert files(new) == before


def test_other_metrics_beside_a_copied_checkpoint_are_foreign(tmp_path):
    new = copy_of_a_run(tmp_path)
    (new / "metrics.jsonl").write_text('{"step": 1}\n')
    with pytest.raises(UserError, match="was not written by a run"):
        run(new)


def test_the_ranks_logs_stay_on_resuming_and_move_with_their_run(tmp_path):
    with opened(tmp_path) as folder:
        save(folder, 1)
    (tmp_path / "logs").mkdir()
    for name in ("rank_0.log", "critic_rank_12.log", "slurm-7.out"):
        (tmp_path / "logs" / name).write_text(name)
    run(tmp_path)
    assert len(files(tmp_path / "logs")) == 3
    run(tmp_path, resume="never")
    assert sorted(files(tmp_path / "previous/1/logs")) == ["critic_rank_12.log", "rank_0.log"]
    assert list(files(tmp_path / "logs")) == ["slurm-7.out"]


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(tmp_path):
    script = f"""
from mindspeed_rl_port.storage.run_folder import RunFolder
with RunFolder({str(tmp_path)!r}, "", "auto", False, note=print) as folder, folder.draft_checkpoint():
    input("open\\n")
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as live:
        assert live.stdout.readline() == b"open\n"
        with pytest.raises(UserError, match=f"Another run is using .*process {live.pid} on"):
            run(tmp_path, resume="never")
        assert len(saved(tmp_path)) == 1
        live.kill()
    run(tmp_path)
    assert saved(tmp_path) == []


def test_the_lock_is_a_plain_flock_as_in_earlier_releases(tmp_path):
    with (tmp_path / LOCK).open("a+b", buffering=0) as theirs:
        with opened(tmp_path), pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        theirs.truncate(0)
        theirs.write(b"process 7 on node")
        with pytest.raises(UserError, match=r"Another run is using .* \(process 7 on node\)"):
            run(tmp_path)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_note(tmp_path, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    (note,) = run(tmp_path)
    assert "nothing keeps a second run out of it" in note


def export_adapter(folder, *names):
    with folder.replacing_weights(1, "adapter") as draft:
        for name in ("adapter_config.json", "base_model.json", *names):
            (draft / name).write_text("{}")


def test_a_users_adapter_folder_is_in_the_way_of_lora_alone(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("mine")
    run(tmp_path)
    run(tmp_path, resume="never")
    before = files(tmp_path)
    with pytest.raises(UserError, match="adapter was not written by a run"):
        run(tmp_path, lora=True)
    assert files(tmp_path) == before and before["adapter/adapter_config.json"] == b"mine"


def test_our_adapter_is_replaced_moved_aside_and_never_lost_while_it_is_loaded(tmp_path):
    with opened(tmp_path, lora=True) as folder:
        export_adapter(folder, "old")
        (tmp_path / "adapter/README.md").write_text("mine")
        export_adapter(folder, "new")
    before = files(tmp_path / "adapter")
    assert before.keys() == {"adapter_config.json", "base_model.json", "new", "README.md"}
    with pytest.raises(UserError, match="would move aside or replace"):
        run(tmp_path, keep=[tmp_path / "adapter"])
    run(tmp_path)
    assert files(tmp_path / "previous/1/adapter") == before and not (tmp_path / "adapter").exists()
