"""A run of the first release, whose rows are now read in another way."""

import shutil
from pathlib import Path

import pytest

from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.errors import UserError
from tests.support.paths import FIXTURES
from tests.support.recorded_run import read_rows, write_rows
from tests.support.resumable import iterations, run


@pytest.mark.parametrize("way_on", ["resume=allow_changes", "map_keys={system: null}"])
def test_the_refusal_says_why_and_how_to_go_on(tmp_path, monkeypatch, way_on):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1", tmp_path / "copy"))
    pairs = Path("pairs.jsonl")
    # That release ignored this column, so its checkpoint is that of this file too.
    write_rows(pairs, [row | {"system_prompt": "Be terse. "} for row in read_rows(pairs)])
    with pytest.raises(
        UserError, match=r"(?s)training data changed.*earlier release.*allow_changes.*map_keys"
    ):
        run(load_config("dpo", "."), worker=None)
    run(load_config("dpo", ".", [f"megatron_training.{way_on}"]))
    assert iterations(Path("dpo"))[-1] == 3
