"""Loads rows as a run does, with the tiny tokenizer and from files in the working folder."""

import csv
import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.data.load import load_examples
from simulator.tiny_tokenizer import save_tiny_tokenizer

OWN_REWARD = {"verifier_function": ["mine.py:reward"]}


@cache
def tokenizer():
    with TemporaryDirectory() as folder:
        return save_tiny_tokenizer(folder)


def write(name, rows):
    """In the format of the name's ending. A table gives every row every column."""
    path, columns = Path(name), list(dict.fromkeys(column for row in rows for column in row))
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pandas.DataFrame(rows).to_parquet(path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([columns, *(map(row.get, columns) for row in rows)])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def data_config(data, algorithm="grpo", rl=None, **settings):
    run = {"load": "model", "data_path": data, **settings}
    return config_from_dict({"megatron_training": run, "rl_config": rl}, algorithm)


def load(data, algorithm="grpo", rl=None, reading=None, **settings):
    return load_examples(data_config(data, algorithm, rl, **settings), tokenizer(), reading)


def said(splits):
    return "\n".join(splits.summary + splits.notices)
