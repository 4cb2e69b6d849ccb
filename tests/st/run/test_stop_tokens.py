"""A base model, whose own files do not name the token with which its template ends a turn."""

import json
import shutil
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer, GenerationConfig

from mindspeed_rl_port.commands import export, preprocess
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.run.job import Job
from mindspeed_rl_port.run.pins import Pins
from tests.support.recorded_run import run_config, write_rows
from tests.support.resumable import run
from tests.support.tiny import model_folder

END_OF_TEXT, END_OF_TURN = 0, 2
TWO_TURNS = [
    {"messages": [{"role": role, "content": text} for role in ("user", "assistant") * 2]} for text in "ab"
]
ROWS = [{"question": text, "answer": "1", "chosen": "1", "rejected": "2"} for text in "ab"]


@pytest.fixture
def base(tmp_path):
    folder = shutil.copytree(model_folder("qwen2", eos_token_id=END_OF_TEXT), tmp_path / "base")
    AutoTokenizer.from_pretrained(folder, eos_token="<|endoftext|>").save_pretrained(folder)
    return folder


def stop_ids(config):
    with ExitStack() as cleanup:
        return Job(config, "cpu", None, cleanup).stop_ids


def test_each_export_stops_at_what_was_taught(tmp_path, base):
    run(run_config(tmp_path, "sft", TWO_TURNS, base, {"prompt_type": None}))
    assert export.main([str(tmp_path / "run"), str(tmp_path / "exported")]) == 0
    for folder in ("run/hf", "exported"):
        assert GenerationConfig.from_pretrained(tmp_path / folder).eos_token_id == [END_OF_TEXT, END_OF_TURN]


@pytest.mark.parametrize("stage", ["sft", "dpo", "ray_grpo"])
def test_the_templates_token_stops_sampling_also_on_a_start_from_the_cache(tmp_path, base, stage):
    config = run_config(tmp_path, stage, ROWS, base, {"prompt_type": None})
    assert [stop_ids(config), stop_ids(config)] == [[END_OF_TEXT, END_OF_TURN]] * 2
    assert stop_ids(run_config(tmp_path, stage, ROWS, base, {"prompt_type": "empty"})) == [END_OF_TEXT]


def test_preprocessed_data_brings_its_own_token(tmp_path, base):
    job = {"input": write_rows(tmp_path / "raw.jsonl", ROWS), "output_prefix": str(tmp_path / "ids")}
    job |= {"tokenizer_name_or_path": str(base), "handler_name": "AlpacaStyleInstructionHandler"}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"prompt_type": "qwen3"}))
    assert preprocess.main([str(tmp_path / "job.yaml")]) == 0
    config = run_config(tmp_path, "sft", ROWS, base, {"data_path": job["output_prefix"]})
    assert stop_ids(config) == [END_OF_TEXT, END_OF_TURN]


def test_a_sampling_run_of_the_first_release_keeps_its_stop_tokens(tmp_path, base):
    config = run_config(tmp_path, "ray_grpo", ROWS, base, {"prompt_type": None})
    with patch("mindspeed_rl_port.run.pins._stored", lambda _: Pins(Reading(every_row=True))):
        assert stop_ids(config) == [END_OF_TEXT]
