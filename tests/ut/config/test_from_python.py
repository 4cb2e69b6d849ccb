"""Functions and rows in a mapping: their names, their digests, and their way to another process."""

import importlib
import json
import os
import subprocess
import sys
import threading
from functools import partial

import datasets
import numpy as np
import pytest
import yaml

from mindspeed_rl_port.config.from_python import WrittenConfig
from mindspeed_rl_port.data.row_source import RowSource
from mindspeed_rl_port.errors import UserError

HELPER = "SCALE = 1\ndef scaled(value):\n    return SCALE * value\n"
# Each function gives 2 for the response "cat".
SCRIPT = """
import dataclasses, enum, functools, json, os, pathlib, re, sys
import numpy as np
import helper
from helper import scaled
from mindspeed_rl_port.config.from_python import WrittenConfig
from mindspeed_rl_port.config.user_code import given_functions
from tests.support.grading import graded, scores

WORDS, TABLE, PATTERN = {"cat", "dog", "owl", "yak"}, np.array([2.0, 5.0]), re.compile("[ac]")
helper.SCALE = 2

class Colour(enum.Enum):
    RED = 2

@dataclasses.dataclass
class Judge:
    colour: Colour
    def __call__(self, response, label, row):
        return self.colour.value

class Length(float):
    def __new__(cls, response, label, row):
        return super().__new__(cls, len(response) - 1)

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def capturing(bonus):
    def closure(response, label, row):
        return bonus * (response in {"cat", "elk", "hen", "ant"})
    return closure

def counted(response, label, row, pattern):
    return len(pattern.findall(response))

functions = [
    lambda response, label, row: TABLE[0] * (response in WORDS),
    lambda response, label, row: scaled(1),
    lambda response, label, row: helper.scaled(1),
    lambda response, label, row: fibonacci(len(response)),
    capturing(2), functools.partial(counted, pattern=PATTERN), Judge(Colour.RED), Length,
]
written = WrittenConfig({"rl_config": {"verifier_function": functions}}, pathlib.Path.cwd())
os.remove("helper.py")  # as on a node that lacks it
given_functions.update(written.functions)
grades = graded(list(written.functions), ["cat"], timeout=60)
print(json.dumps({name: [*scores(grades, name), f.digest.hex()] for name, f in written.functions.items()}))
"""


def run_script(folder, text, hash_seed):
    folder.mkdir()
    (folder / "helper.py").write_text(HELPER)
    (folder / f"{folder.name}.py").write_text(text)
    variables = {**os.environ, "PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, f"{folder.name}.py"], cwd=folder, env=variables)
    return {name.removeprefix("<python>:"): found for name, found in json.loads(output).items()}


def test_functions_reach_the_graders_and_count_by_code_and_values(tmp_path):
    first = run_script(tmp_path / "first", SCRIPT, 1)
    assert list(first) == [
        "lambda",
        "lambda_2",
        "lambda_3",
        "lambda_4",
        "closure",
        "counted",
        "Judge",
        "Length",
    ]
    assert [score for score, _ in first.values()] == [2] * 8
    moved = "# a comment\n\n" + SCRIPT.replace("    lambda", "  lambda")
    assert run_script(tmp_path / "moved", moved, 2) == first
    edits = {"5.0": "6.0", "SCALE = 2": "SCALE = 3", "n < 2": "n < 3", "capturing(2)": "capturing(3)"}
    edited = SCRIPT
    for old, new in (
        edits | {"[ac]": "[act]", "RED = 2": "RED = 3", "(response) - 1": "(response) + 1"}
    ).items():
        edited = edited.replace(old, new)
    after = run_script(tmp_path / "edited", edited, 1)
    assert [name for name in first if first[name][1] == after[name][1]] == []


def test_a_captured_tensor_counts_by_its_values(tmp_path):
    import torch

    def scaling(values):
        scale = torch.tensor(values)
        return lambda *_: scale

    sections = {"rl_config": {"verifier_function": [scaling([1.0]), scaling([1.0]), scaling([2.0])]}}
    assert len(WrittenConfig(sections, tmp_path).functions) == 2


def test_a_later_import_does_not_change_a_digest(tmp_path, monkeypatch):
    def reward(response, label, row):
        return json.tool

    monkeypatch.delitem(sys.modules, "json.tool", raising=False)
    before = WrittenConfig({"policy_loss": reward}, tmp_path).functions["<python>:reward"].digest
    importlib.import_module("json.tool")  # as a package that loads its parts on first use would
    assert WrittenConfig({"policy_loss": reward}, tmp_path).functions["<python>:reward"].digest == before


def test_the_filter_names_the_verifier_that_it_equals(tmp_path):
    rl = {"filter_groups_metric": lambda *_: 1, "verifier_function": (lambda *_: 0, "format", lambda *_: 1)}
    written = WrittenConfig({"rl_config": rl | {"epochs": np.int64(2)}}, tmp_path)
    assert yaml.safe_load(written.file.read_text())["rl_config"] == {
        "verifier_function": ["<python>:lambda", "format", "<python>:lambda_2"],
        "filter_groups_metric": "<python>:lambda_2",
        "epochs": 2,
    }


ROWS = [{"question": "${a} é\n\u2028", "answer": 0.1}, {"question": "b", "answer": 2.5}]
MIXED = [{"question": "a", "answer": "007"}, {"question": "b", "answer": 2, "more": {"c": [1]}}]
NESTED = [{"question": "a", "more": {"b": {"c": 1}}}, {"question": "b", "more": {"b": "text"}}]


def loud(columns):
    return {"question": [text.upper() for text in columns["question"]]}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda table: MIXED, MIXED),
        (lambda table: [{"question": "a", "answer": np.int64(3)}], [{"question": "a", "answer": 3}]),
        (lambda table: table.select([1, 0]), ROWS[::-1]),
        (lambda table: table.cast_column("answer", datasets.Value("float32")).with_format("numpy"), ROWS),
        (lambda table: table.select([1]).with_transform(loud), [{"question": "B"}]),
        (lambda table: datasets.Dataset.from_list(NESTED, on_mixed_types="use_json"), NESTED),
    ],
    ids=["mixed", "numpy", "selected", "float32", "transformed", "json"],
)
def test_rows_are_read_as_they_were_given(tmp_path, make, expected):
    rows = make(datasets.Dataset.from_list(ROWS))
    ((_, path),) = WrittenConfig({"megatron_training": {"data_path": rows}}, tmp_path).references
    assert [row.values for row in RowSource(path, (), print)] == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reward_funcs": len}, "rl_config.verifier_function"),
        ({"lr": len}, "training.lr should be.*only in verifier_function"),
        ({"policy_loss": partial(max, threading.Lock())}, "rl_config.policy_loss: max cannot be sent.*lock"),
        ({"data_path": [{"a": 1}, "text"]}, "training.data_path, row 2 should be a dict"),
        ({"data_path": [{"a": {1}}]}, "row 1.*it has a set"),
        ({"valid_data_path": {"train": []}}, "should be a path, a list of dicts or a datasets.Dataset"),
    ],
)
def test_what_cannot_stand_there_is_refused_by_its_place(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        WrittenConfig({"rl_config" if "policy_loss" in keys else "megatron_training": keys}, tmp_path)
