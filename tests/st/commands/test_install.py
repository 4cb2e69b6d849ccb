"""Installed outside the checkout, `msrl` finds its presets and trains."""

import os
import shutil
import subprocess
import sys

from tests.support.paths import ROOT
from tests.support.recorded_run import Recording, policy_folder

SHIPPED = ("mindspeed_rl_port", "configs", "pyproject.toml", "setup.py", "README.md", "LICENSE")


def test_a_wheel_trains_a_preset(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    shutil.rmtree(source)

    settings = {"load": policy_folder(), "save": "run", "train_iters": 1, "eval_iters": 1}
    command = [sys.executable, site / "bin" / "msrl", "train", "--config-name", "grpo_smollm2_135m_cpu"]
    command += [f"megatron_training.{key}={value}" for key, value in settings.items()]
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"Config: {site}" in done.stdout
    assert Recording(tmp_path).metrics[1]["train/samples"] == 64
    assert (tmp_path / "run" / "report.html").exists()
