"""Text from a file, a config or an exception stays text: in the terminal, and in a saved config."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from mindspeed_rl_port.commands import check
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.load import config_from_dict, load_config
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.errors import RunError
from simulator.tiny_tokenizer import save_tiny_tokenizer

HOSTILE, SHOWN = "a\x1b]0;title\x07\x9b2J\r\u202eb", r"a\x1b]0;title\x07\x9b2J\r\u202eb"
RUN = {"stage": "sft", "load": "model", "data_path": "rows.jsonl"}


def saved(folder, sections):
    (folder / "job.yaml").write_text(json.dumps(sections))
    return str(folder / "job.yaml")


def assert_spelled_out(text):
    assert SHOWN in text and not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", text)


@pytest.mark.parametrize(
    ("command", "keys", "status"),
    [
        ("check", {"data_path": HOSTILE}, 0),
        ("check", {HOSTILE: 1}, 2),
        ("train", {"lr": HOSTILE}, 2),
        ("plan", {"hardware": HOSTILE}, 2),
    ],
)
def test_a_configs_text_in_the_terminal(tmp_path, capsys, command, keys, status):
    assert main([command, "--config-name", saved(tmp_path, {"megatron_training": RUN | keys})]) == status
    assert_spelled_out("".join(capsys.readouterr()))


@pytest.mark.parametrize(("good_rows", "status"), [(0, 2), (1, 0)], ids=["error", "notice"])
def test_a_columns_name_or_a_files_in_the_terminal(tmp_path, capsys, good_rows, status):
    save_tiny_tokenizer(tmp_path)
    (folder := tmp_path / "data").mkdir()
    rows = [{HOSTILE: 1}] + [{"task": "q", "answer": "a"}] * good_rows
    (folder / f"{HOSTILE if good_rows else 'rows'}.json").write_text(json.dumps(rows))
    job = {
        "input": str(folder),
        "output_prefix": str(tmp_path / "out"),
        "tokenizer_name_or_path": str(tmp_path),
        "handler_name": "AlpacaStyleInstructionHandler",
        "map_keys": {"prompt": "task"},
    }
    assert main(["preprocess", saved(tmp_path, job)]) == status
    assert_spelled_out("".join(capsys.readouterr()))


def test_a_failed_runs_exception_in_the_terminal(tmp_path, capsys, monkeypatch):
    def fail(config):
        raise RunError(f"rank 0:\n\t{HOSTILE}")

    monkeypatch.setattr(check, "run", fail)
    assert main(["check", "--config-name", saved(tmp_path, {"megatron_training": RUN})]) == 1
    assert capsys.readouterr().err == f"Error: rank 0:\n\t{SHOWN}\n"


def test_an_unforeseen_exception_in_the_terminal(tmp_path):
    code = f"""
from mindspeed_rl_port.commands import check, main
def fail(config): raise ValueError({HOSTILE!a})
check.run = fail
main.main(["check", "--config-name", {saved(tmp_path, {"megatron_training": RUN})!r}])"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert done.returncode == 1 and b"Traceback" in done.stderr
    assert_spelled_out(done.stderr.decode())


@pytest.mark.parametrize(
    "text", ["${", "a${b}", "${oc.env:HOME}", r"\${x}", r"C:\\${x}\\", "$${${a}}", "${a b", "\\", HOSTILE]
)
def test_literal_text_survives_the_saved_config(tmp_path, text):
    run = RUN | {"save": text, "map_keys": {"prompt": text}, "dataset_additional_keys": [text]}
    config = config_from_dict({"megatron_training": run})
    for _ in range(2):
        (tmp_path / "config.yaml").write_text(config.to_yaml())
        config = load_config("config", tmp_path)
        data = config.data
        assert (config.run.save, data.map_keys["prompt"], *data.dataset_additional_keys) == (text,) * 3


@pytest.mark.parametrize(
    "written",
    [
        "${oc.env:TOKEN}",
        "${ oc.env : 'TOKEN' , none }",
        "${oc.env:UNSET_HERE,${oc.env:TOKEN}}",
        "${oc.env:TOKEN,${megatron_training.stage}}",
        "${rl_config.wandb_project}/x",
        r"\${oc.env:HOME}\\${oc.env:TOKEN}-${oc.env:TOKEN}",
        "${oc.decode:${oc.env:TOKEN}}",
    ],
)
@pytest.mark.parametrize("secret", ["s3cr3t", "s3cr3t-2.5"])
def test_a_variable_stays_a_reference(tmp_path, monkeypatch, written, secret):
    monkeypatch.setenv("TOKEN", secret)
    run = RUN | {
        "stage": "dpo",
        "load": written,
        "ref_model": f"{written}/ref",
        "map_keys": {"prompt": written},
    }
    sections = {"megatron_training": run, "rl_config": {"wandb_project": "${oc.env:TOKEN}"}}
    config = load_config(saved(tmp_path, sections))
    assert secret in config.actor.load and secret not in config.to_yaml()
    (tmp_path / "config.yaml").write_text(config.to_yaml())
    again = load_config("config", tmp_path)
    assert again == config and again.to_yaml() == config.to_yaml()


def test_only_the_keys_that_name_a_variable_follow_it(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVICE", "auto")
    monkeypatch.setenv("ROWS", "8")
    run = RUN | {"device": "${oc.env:DEVICE}", "global_batch_size": "${oc.env:ROWS}"}
    stored = yaml.safe_load(load_config(saved(tmp_path, {"megatron_training": run})).to_yaml())
    assert [stored["megatron_training"][key] for key in ("device", "resume", "global_batch_size")] == [
        "${oc.env:DEVICE}",
        "auto",
        8,
    ]


def test_the_ranks_variables_may_be_references(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t")
    file = saved(tmp_path, {"env_vars": {"HF_TOKEN": "${oc.env:TOKEN}", "PS1": "${PWD}"}})
    config = config_from_dict({"rl_config": {"runtime_env_path": file}})
    assert runtime_environment(config)[0] == {"HF_TOKEN": "s3cr3t", "PS1": "${PWD}"}


@pytest.mark.parametrize(("command", "keys", "status"), [("check", {}, 0), ("train", {"load": None}, 2)])
def test_a_reader_that_has_left_changes_no_outcome(tmp_path, command, keys, status):
    """As in `msrl plan | head`."""
    job = saved(tmp_path, {"megatron_training": RUN | keys})
    code = "import sys; from mindspeed_rl_port.commands.main import main; sys.exit(main())"
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        arguments = [sys.executable, "-c", code, command, "--config-name", job]
        done = subprocess.run(arguments, stdout=pipe, stderr=subprocess.PIPE)
    assert done.returncode == status and b"Broken pipe" not in done.stderr
