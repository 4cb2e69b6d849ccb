"""Installed outside the checkout, `msrl` finds its presets and trains."""

import os
import shlex
import shutil
import subprocess
import sys

from tests.support.paths import ROOT
from tests.support.recorded_run import Recording, policy_folder

SHIPPED = ("mindspeed_rl_port", "configs", "pyproject.toml", "setup.py", "README.md", "LICENSE")


def test_a_wheel_trains_a_preset_and_what_init_writes(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    shutil.rmtree(source)

    environment = os.environ | {"PYTHONPATH": str(site)}

    def msrl(*arguments):
        command = [sys.executable, site / "bin" / "msrl", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    settings = {"load": policy_folder(), "save": "run", "train_iters": 1, "eval_iters": 1}
    overrides = [f"megatron_training.{key}={value}" for key, value in settings.items()]
    assert f"Config: {site}" in msrl("train", "--config-name", "grpo_smollm2_135m_cpu", *overrides)
    assert Recording(tmp_path).metrics[1]["train/samples"] == 64
    assert (tmp_path / "run" / "report.html").exists()

    next_command = shlex.split(msrl("init", "my start").splitlines()[-1])
    msrl(*next_command[1:], f"megatron_training.load={policy_folder()}", "megatron_training.train_iters=1")
    assert Recording(tmp_path / "my start").metrics[1]["train/samples"] == 32
