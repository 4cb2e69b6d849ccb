"""`msrl init` and `msrl --version`. tests/st/commands/test_install.py trains what the first writes."""

import tomllib

import pytest

from mindspeed_rl_port.commands.init import FILES
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.user_code import load_function
from tests.support.paths import ROOT


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"msrl {project['version']}\n"


def test_a_moved_folder_uses_its_own_files(tmp_path):
    assert main(["init", str(tmp_path / "first")]) == 0
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    config = load_config(str(moved / "config.yaml"))
    assert str(moved / "train.jsonl") in config.data.data_path
    reward = load_function(config.rl.verifier_function[0])
    assert reward("Paris", "Paris", {}) > reward("It is Paris.", "Paris", {}) > reward("", "Paris", {})


@pytest.mark.parametrize("name", FILES)
def test_nothing_is_written_beside_a_file_of_the_same_name(tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert main(["init", str(tmp_path)]) == 2
    assert f"already has {name}" in capsys.readouterr().err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


def test_a_file_is_refused_as_the_folder(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert main(["init", str(tmp_path / "notes")]) == 2
    assert "Cannot write to" in capsys.readouterr().err
