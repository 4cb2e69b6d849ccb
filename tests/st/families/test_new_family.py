"""The file that docs/models.md shows is all that a new family needs."""

import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.support.paths import ROOT


@pytest.mark.slow
def test_one_file_adds_a_family(tmp_path):
    package = shutil.copytree(ROOT / "mindspeed_rl_port", tmp_path / "mindspeed_rl_port")
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    guide = (ROOT / "docs" / "models.md").read_text().partition("## Adding a family")[2]
    (package / "families" / "ministral.py").write_text(
        textwrap.dedent(re.search(r"(?s)```python(.*?)```", guide)[1])
    )
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.new_family"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT))), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "num_experts=8 is not supported in a ministral model" in result.stderr
    assert "Comparing a tiny ministral model" in result.stdout
    assert "an export of 13.5 GiB" in result.stdout  # Mistral-7B's 7.25 billion weights, in bf16
