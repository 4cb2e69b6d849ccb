"""Which file a name means."""

import pytest

from mindspeed_rl_port.config.files import PRESETS
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.preprocess import load_job
from mindspeed_rl_port.errors import UserError

PRESET = "grpo_qwen25_7b_A3"


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The working folder, with a name that Hydra's and OmegaConf's grammars would misread."""
    (folder := tmp_path / "it's ${a}, \\ 配置").mkdir()
    monkeypatch.chdir(folder)
    return folder


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.mark.parametrize("name", [PRESET, f"{PRESET}.yaml"])
def test_each_place_beats_those_after_it(work, name):
    (work / "given").mkdir()
    assert load_config(name, "given").source == str(PRESETS / f"{PRESET}.yaml")
    for seed, folder in enumerate(["configs", ".", "given"]):
        write(work / folder / f"{PRESET}.yaml", f"megatron_training: {{seed: {seed}}}")
        assert load_config(name, "given").run.seed == seed


def test_a_data_preset_is_searched_in_the_same_order(work):
    (work / "given").mkdir()
    shipped = (PRESETS / "datasets/deepscaler.yaml").read_text()
    for folder in ("configs/datasets", ".", "given", "given/datasets"):
        write(work / folder / "deepscaler.yaml", shipped)
        assert load_job("deepscaler", "given", [])[1] == [f"Config: {work / folder / 'deepscaler.yaml'}"]
    with pytest.raises(UserError, match="No data set config"):
        load_job(PRESET, None, [])


def test_an_edited_model_block_reaches_a_preset(work):
    block = (PRESETS / "model/qwen25_7b.yaml").read_text()
    write(work / "configs/model/qwen25_7b.yaml", block.replace("num_layers: 28", "num_layers: 4"))
    assert load_config(PRESET).actor.block.num_layers == 4


def test_a_file_includes_its_own_neighbour_first(work):
    write(work / "base.yaml", "megatron_training: {seed: 1}")
    write(work / "configs/base.yaml", "megatron_training: {seed: 2}")
    write(work / "configs/mine.yml", "defaults: [base]")
    assert load_config("mine").run.seed == 2


def test_a_missing_path_is_not_replaced_by_a_preset(work):
    with pytest.raises(UserError, match="No config"):
        load_config(f"./{PRESET}.yaml")


def test_here_is_the_folder_of_the_file_that_says_it(work):
    write(
        work / "configs/base.yaml", "megatron_training:\n  data_path: ${here}/a\n  system_prompt: \\${here}"
    )
    write(work / "mine.yaml", "defaults: [base]\nmegatron_training:\n  save: ${here}/run")
    config = load_config("mine")
    assert f"{work}/configs/a" in config.data.data_path
    assert (config.run.save, config.data.system_prompt) == (f"{work}/run", "${here}")
    write(work / "elsewhere/config.yaml", config.to_yaml())
    assert load_config("elsewhere/config.yaml") == config
