"""Damage that leaves every file its size."""

import pickle
import random
import shutil

import pytest

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.loops.launch import train
from mindspeed_rl_port.weights import torch_dist as torch_dist
from tests.support.paths import FIXTURES
from tests.support.recorded_run import read_rows
from tests.support.resumable import differing, resumable_config, run
from tests.support.tiny import TIMEOUT_S

KEYS = {"save_interval": 1, "keep_checkpoints": 3, "eval_iters": 0}
LAST = "checkpoints/iter_0000003"
WEIGHT = "model.layers.1.mlp.down_proj.weight"
MOMENT = f"optimizer.exp_avg_sq.{WEIGHT}"


def config_in(folder, **keys):
    return resumable_config(folder, run=KEYS | keys)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(config_in(folder))
    return folder / "run"


@pytest.fixture
def save(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def too_large_for_the_controller(monkeypatch):
    monkeypatch.setattr(torch_dist, "CHECKED_AT_START_BYTES", 0, raising=False)


def flip(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


def damage_tensor(role, name):
    places = pickle.loads((role / ".metadata").read_bytes()).storage_data
    place = next(place for index, place in places.items() if index.fqn == name)
    flip(role / place.relative_path, place.offset + place.length // 2)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_bit_in_any_file_sends_the_run_to_the_checkpoint_before(finished, tmp_path, capsys):
    names = list(contents(finished / LAST))
    assert {"trainer.json", ".metadata", "tokenizer.json", "__0_0.distcp"} <= {name.name for name in names}
    for number, name in enumerate(names):
        save = shutil.copytree(finished, tmp_path / str(number) / "run")
        content = (save / LAST / name).read_bytes()
        flip(
            save / LAST / name,
            content.index(b'"position": ') + 13 if name.stem == "trainer" else len(content) // 2,
        )
        damaged = contents(save / LAST)
        run(config_in(save.parent, train_iters=2), worker=None)
        out = capsys.readouterr().out
        assert "fails its checksum" in out and name.name in out and "finished, at iteration 2" in out, name
        assert damaged.items() <= contents(save / f"{LAST}.damaged1").items()
        assert len(read_rows(save / f"{LAST}.damaged1/metrics.jsonl")) == 3


def test_every_byte_of_a_tensor_file_is_covered(save):
    file, draw = save / LAST / "actor/__0_0.distcp", random.Random(0)
    files, size = torch_dist.ShardedFiles(file.parent), file.stat().st_size
    for at in (0, size - 1, *draw.sample(range(size), 100)):
        flip(file, at)
        with pytest.raises(UserError, match="fails its checksum"):
            files.check()
        flip(file, at)
    files.check()


def test_whole_tensors_of_another_iteration_are_damage_too(save):
    shutil.copy(save / "checkpoints/iter_0000002/actor/__0_0.distcp", save / LAST / "actor")
    with pytest.raises(UserError, match="fails its checksum"):
        torch_dist.ShardedFiles(save / LAST / "actor").read(WEIGHT, ())


@pytest.mark.parametrize("name", [pytest.param(WEIGHT, marks=pytest.mark.slow), MOMENT])
@pytest.mark.usefixtures("too_large_for_the_controller")
def test_damage_that_a_rank_finds_is_trained_again_from_the_checkpoint_before(save, finished, capsys, name):
    shutil.rmtree(save / LAST)
    damage_tensor(save / "checkpoints/iter_0000002/actor", name)
    run(config_in(save.parent))
    assert "kept as iter_0000002.damaged1. Using iter_0000001" in capsys.readouterr().out
    assert differing(finished, save) == []


@pytest.mark.slow
@pytest.mark.usefixtures("too_large_for_the_controller")
def test_where_workers_cannot_restart_the_next_launch_uses_the_checkpoint_before(save, capsys):
    damage_tensor(save / LAST / "actor", WEIGHT)
    config = resumable_config(save.parent, run=KEYS | {"train_iters": 4}, pp=2)
    with ForkedCluster(TIMEOUT_S) as cluster, pytest.raises(RunError):
        cluster.can_restart = False
        train(config, cluster)
    run(config)
    assert "Resuming after iteration 2" in capsys.readouterr().out


@pytest.mark.usefixtures("too_large_for_the_controller")
def test_damage_that_the_final_export_finds_is_not_exported(save):
    shutil.rmtree(save / "hf")
    damage_tensor(save / LAST / "actor", WEIGHT)
    with pytest.raises(RunError, match="train those iterations again"):
        run(config_in(save.parent), worker=None)
    assert not (save / "hf").exists() and (save / f"{LAST}.damaged1").exists()


@pytest.mark.parametrize("name", [WEIGHT, MOMENT, "tokenizer.json"])
@pytest.mark.parametrize("named", ["", LAST, f"{LAST}/actor"])
def test_export_and_load_refuse_damage_and_name_another_checkpoint(save, tmp_path, capsys, named, name):
    actor = save / LAST / "actor"
    if name == "tokenizer.json":
        (actor / name).write_bytes((actor / name).read_bytes().replace(b'"a":', b'"b":', 1))
    else:
        damage_tensor(actor, name)
    shutil.rmtree(save / "hf")
    before = contents(save)
    assert main(["export", str(save / named), str(tmp_path / "out")]) == 2
    assert f"such as {save}/checkpoints/iter_0000002" in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))
    with pytest.raises(UserError, match=r"fails its checksum.* such as .*iter_0000002"):
        run(resumable_config(tmp_path / "next", model=save / named), worker=None)
    assert contents(save) == before


def test_the_weights_can_be_saved_from_a_checkpoint_whose_optimizer_is_damaged(save, tmp_path):
    damage_tensor(save / LAST / "actor", MOMENT)
    assert main(["export", str(save), str(tmp_path / "out"), "--skip-optimizer"]) == 0
    assert contents(tmp_path / "out") == contents(save / "hf")


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "optimizer.exp_avg.model.embed_tokens.weight"])
def test_format_1_is_checked_too_and_a_lone_checkpoint_stays_as_it_is(tmp_path, monkeypatch, name):
    folder = shutil.copytree(FIXTURES / "format_1", tmp_path / "copy")
    monkeypatch.chdir(folder)
    damage_tensor(folder / "dpo/checkpoints/iter_0000002/actor", name)
    before = contents(folder)
    with pytest.raises(UserError, match=r"fails its checksum.* no other to resume from"):
        run(load_config("dpo", folder), worker=None)
    assert before.items() <= contents(folder).items()
