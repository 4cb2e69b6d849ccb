"""YAML as people save it, its limits, and that reading it runs nothing."""

import subprocess
import sys

import pytest

from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.errors import UserError
from tests.support.yaml_files import CLEAN, UNTIDY


def load(folder, content, name="run.yaml"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(name.partition(".")[0], folder).to_yaml()


@pytest.mark.parametrize("kind", UNTIDY)
def test_untidy_yaml_gives_the_clean_files_config(tmp_path, kind):
    clean = load(tmp_path, CLEAN)
    assert load(tmp_path, UNTIDY[kind], "untidy.yml") == clean
    assert load(tmp_path, "defaults: [untidy]") == clean


def test_an_included_file_may_name_its_package(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "a.yaml").write_text(f"\n# A part\n# @package _global_\n{CLEAN}", "utf-8-sig")
    assert load(tmp_path, "defaults: [{parts: a}]") == load(tmp_path, CLEAN)


def doubling(first, step, count=40):
    return "\n".join([first, *(step.replace("N", str(n + 1)).replace("M", str(n)) for n in range(count))])


REFERENCES = "megatron_training:\n  map_keys:\n    a0: x"
REFUSED = {
    "deep": ("a: " + "[" * 100_000, "limit of 32 levels"),
    "deep by aliases": (doubling("a0: &a0 x", "aN: &aN [*aM]"), "limit of 32 levels"),
    "aliases": (doubling("a0: &a0 x", "aN: &aN [*aM, *aM]"), "limit of 10000 values"),
    "merges": (doubling("a0: &a0 {x: 1}", "aN: &aN {<<: [*aM, *aM]}"), "limit of 10000 values"),
    "own alias": ("a: &a [*a]", "refers to itself"),
    "references": (
        doubling(REFERENCES, "    aN: ${.aM}${megatron_training.map_keys.aM}"),
        "limit of 10000 `",
    ),
    "large": ("#" * 300_000, "limit of 256 KiB"),
    "twice": ("actor_config:\n  min_lr: 0\n  min-lr: 1", "(?s)duplicate key min-lr.*line 3"),
    "two documents": (f"{CLEAN}---\n{CLEAN}", "several documents"),
    "mixed indents": (CLEAN.replace("  seed", "\tseed"), "(?s)line 4.*both tabs and spaces"),
    "gbk value": (CLEAN.encode("gbk"), "(?s)not UTF-8.*line 2"),
    "a list": ("- a", "should hold `key: value`"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_past_a_limit_or_ambiguous_is_refused_even_when_included(tmp_path, kind):
    content, message = REFUSED[kind]
    for text, name in ((content, "inner.yaml"), ("defaults: [inner]", "outer.yaml")):
        with pytest.raises(UserError, match=message):
            load(tmp_path, text, name)


@pytest.mark.parametrize(
    "content",
    [
        "actor_config: {lr: !!python/object/apply:os.mkdir [ran]}",
        "actor_config: {lr: !!python/module:planted ''}",
        "actor_config: {lr: '${eval:\"__import__(planted)\"}'}",
        "actor_config: {_target_: planted.f}",
        "hydra: {searchpath: ['pkg://planted']}",
    ],
)
def test_a_config_runs_no_code(tmp_path, monkeypatch, content):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError):
        load(tmp_path, content)
    assert "planted" not in sys.modules
    assert not (tmp_path / "ran").exists()


APPLICATION = """
import warnings

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime

from mindspeed_rl_port.config.load import load_config


def state():
    return (
        id(GlobalHydra.instance().hydra), hydra.version.getbase(), JobRuntime().get("name"),
        HydraConfig.get().job.name, ConfigStore.instance().list(""), list(warnings.filters),
    )


@hydra.main(config_path=".", config_name="theirs", version_base="1.2")
def main(theirs):
    before = state()
    print(load_config("ours", ".").run.seed, state() == before, hydra.compose("theirs").width)


main()
"""


def test_loading_inside_a_hydra_application_leaves_it_as_it_was(tmp_path):
    (tmp_path / "application.py").write_text(APPLICATION)
    (tmp_path / "theirs.yaml").write_text("width: 7")
    (tmp_path / "ours.yaml").write_text("defaults: [clean]")
    (tmp_path / "clean.yaml").write_text(CLEAN)
    done = subprocess.run([sys.executable, "application.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "123 True 7\n", done.stderr
