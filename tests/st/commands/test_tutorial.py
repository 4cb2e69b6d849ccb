"""docs/tutorial.md, followed as a reader would: save each file, and run each command as it is written."""

import multiprocessing
import os
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from mindspeed_rl_port.commands.main import main
from tests.support.pages import DOCS, blocks, commands, file_name
from tests.support.paths import ROOT
from tests.support.recorded_run import policy_folder, read_rows
from tests.support.tiny import TIMEOUT_S

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDS_AN_INSTALLATION = ("make demo-env", ". .venv-demo/bin/activate", "vllm serve trained/hf")
NEEDS_8_GPUS = "msrl train --config-name cluster"
SLOW = ("msrl verify --config-name cluster --tiny", "msrl doctor", "msrl train --config-name config")


def _execute(program, *arguments):
    if program == "msrl":
        sys.exit(main(arguments))
    assert program == "python"
    runpy.run_path(*arguments, run_name="__main__")


def run(words):
    """In a fork, which has torch imported already, and whose patches to it end with the command."""
    child = multiprocessing.get_context("fork").Process(target=_execute, args=words)
    child.start()
    child.join(10 * TIMEOUT_S)
    child.kill()
    return child.exitcode


def follow_the_tutorial(capfd, tiny_model, left_out=()):
    """Returns the lines of its `text` blocks that the commands before them did not print."""
    printed, unseen = "", []
    for language, text in blocks(DOCS / "tutorial.md", "sh", "python", "yaml", "text"):
        if language == "text":
            unseen += [line for line in text.splitlines() if line not in printed]
        elif language != "sh":
            Path(file_name(text)).write_text(text)
        else:
            printed = ""
            for words in commands(text):
                line = shlex.join(words)
                if words[0] == "cd":
                    os.chdir(words[1])
                    if tiny_model:  # a folder is preferred to the hub id of the same name
                        Path(MODEL).parent.mkdir()
                        Path(MODEL).symlink_to(tiny_model)
                elif line not in (*NEEDS_AN_INSTALLATION, *left_out):
                    status, output = run(words), "".join(capfd.readouterr())
                    if line == NEEDS_8_GPUS:
                        assert status == 2 and "needs 8 NVIDIA device(s)" in output, output
                    else:
                        assert status == 0, f"{line}\n{output}"
                    printed += output
    return unseen


def scores(folder):
    return [row["eval/score"] for row in read_rows(Path(folder, "metrics.jsonl")) if "eval/score" in row]


@pytest.fixture(autouse=True)
def _offline_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("left_out", [SLOW, pytest.param((), marks=pytest.mark.slow)], ids=["quick", "whole"])
def test_the_tutorial_works_on_a_tiny_model(capfd, left_out):
    unseen = follow_the_tutorial(capfd, policy_folder(), left_out)
    assert unseen == ["fp32: this layout matches transformers."] * bool(left_out)
    assert "demo-env" in (ROOT / "Makefile").read_text()

    assert scores("trained") == pytest.approx(scores("before") + scores("after"))
    assert len(read_rows(Path("before/eval/iter_0000000.jsonl"))) == 40
    assert Path("comparison.html").exists() and "exact" in Path("trained/report.html").read_text()
    first, last = (load_file(Path(folder, "model.safetensors")) for folder in (MODEL, "trained/hf"))
    assert first.keys() == last.keys() and not any(torch.equal(first[name], last[name]) for name in first)


@pytest.mark.slow
def test_the_script_for_users_of_trl_trains(capfd):
    ((_, script),) = blocks(DOCS / "from_trl.md", "python")
    Path("script.py").write_text(script.replace(MODEL, str(policy_folder())))
    assert run(["python", "script.py"]) == 0
    assert capfd.readouterr().out.endswith("runs/brevity/hf\n")


@pytest.mark.slow
def test_the_real_model_learns_the_tutorials_task(capfd):
    """It needs SmolLM2-135M-Instruct in the hub's cache, where `make test` leaves it."""
    follow_the_tutorial(capfd, None, SLOW)
    before, after = scores("trained")
    print(f"eval/score went from {before:.3f} to {after:.3f}")
    assert after > before + 0.3
