"""Lists of data sets: their sources, their shares of each batch, and their validation rows."""

import json
import random
from collections import Counter
from fractions import Fraction
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import pytest

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.from_python import WrittenConfig
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.data.order import batch_indices, mixed_indices
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.run.pins import pin_inputs
from mindspeed_rl_port.verify.batches import rows_batch
from tests.support.loading import data_config, load, said, tokenizer, write
from tests.support.mock_hub import mock_hub


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(mark, count=1, **columns):
    answers = {"answer": "1", "chosen": "y", "rejected": "n"}
    return [{"question": f"{mark}{number}", **answers, **columns} for number in range(count)]


def sources(examples):
    return [example.source for example in examples]


@pytest.mark.parametrize(
    ("files", "paths", "expected"),
    [
        ("gsm8k.v2.jsonl math.csv", None, "gsm8k.v2 math"),
        ("x/math/test.jsonl x/code/test.jsonl y.jsonl", None, "math/test code/test y"),
        ("a/v1/test.jsonl b/v1/test.jsonl", None, "a/v1/test b/v1/test"),
        ("a.jsonl a.csv", None, "a.jsonl a.csv"),
        ("a.csv a.jsonl", "a.*", "a.csv a.jsonl"),
        ("a_0.jsonl a_1.jsonl", None, "a_0 a_1"),
        ("math/train-00000-of-00002.jsonl math/train-00001-of-00002.jsonl", "math", "math math"),
        ("math/part-0.jsonl math/part-1.jsonl b.jsonl", "math b.jsonl", "math math b"),
        ("math/0.jsonl math/1.jsonl", "math/*.jsonl", "math math"),
        ("set/aime_2024.jsonl set/aime_2025.jsonl", "set", "aime_2024 aime_2025"),
        ("set/x/train.jsonl set/y/train.jsonl", "set:x set:y", "set:x set:y"),
    ],
)
def test_a_source_is_a_files_stem_and_two_are_never_merged(files, paths, expected):
    for name in files.split():
        write(name, rows(name))
    assert sources(load((paths or files).split()).train) == expected.split()


@pytest.mark.parametrize("algorithm", ["grpo", "sft", "dpo"])
def test_a_rows_own_data_source_wins(algorithm):
    own = [row for name in ("lab/math", 7, None, " ") for row in rows(name, data_source=name)]
    splits = load([write("a.jsonl", own), "builtin:larger_number:test"], algorithm, seq_length=200)
    assert sources(splits.train[:5]) == ["lab/math", "7", "a", "a", "larger_number"]
    assert splits.sources == ["lab/math", "7", "a", "larger_number"]


def test_each_hub_set_in_a_list_is_pinned_and_is_one_source(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "hub", monkeypatch) as hub:
        files = {f"{name}.jsonl": json.dumps(rows(name)) for name in ("train_a", "train_b", "test")}
        first, second = hub.push("lab/math", files), hub.push("other/math", files)
        paths = ["lab/math", write("a.jsonl", rows("a")), "other/math:train"]
        config, _ = pin_inputs(data_config(paths, load=".", valid_data_path=["lab/math:test"]), None, print)
        assert config.data.data_path == (f"lab/math@{first}", "a.jsonl", f"other/math@{second}:train")
        assert config.data.valid_data_path == (f"lab/math@{first}:test",)
        splits = load(["lab/math", f"other/math@{second}"], valid_data_path=config.data.valid_paths)
    assert sources(splits.train) == ["lab/math"] * 2 + ["other/math"] * 2
    assert sources(splits.valid) == ["math"]


def one_by_one(weights, count):
    """Sainte-Laguë's rule: the next seat goes to the party with the most votes for each odd number."""
    seats = [0] * len(weights)
    for _ in range(count):
        party = max(range(len(weights)), key=lambda i: Fraction(str(weights[i])) / (2 * seats[i] + 1))
        seats[party] += 1
        yield party


@pytest.mark.parametrize("seed", range(20))
def test_any_position_of_a_mix_is_found_directly(seed):
    draw = random.Random(seed)
    weights = [1, *(draw.choice([0, 0.1, 0.3, 1, 1, 2, 25]) for _ in range(draw.randrange(5)))]
    sizes = [draw.randint(1, 9) for _ in weights]
    owners = [owner for owner, size in enumerate(sizes) for _ in range(size)]
    stream = mixed_indices(sizes, weights, 0, 200, seed, True)
    assert [owners[row] for row in stream] == list(one_by_one(weights, 200))
    for start in range(0, 190, 3):
        assert mixed_indices(sizes, weights, start, 7, seed, True) == stream[start : start + 7]
    for owner, size in enumerate(sizes):
        own = [row for row in stream if owners[row] == owner]
        assert all(len(set(own[start : start + size])) == size for start in range(0, len(own) - size, size))


def test_each_set_has_an_order_of_its_own_and_one_set_keeps_the_usual_order():
    stream = mixed_indices([20, 20], [1, 1], 0, 40, 7, True)
    assert stream[::2] != [row - 20 for row in stream[1::2]]
    assert stream != mixed_indices([20, 20], [1, 1], 0, 40, 8, True)
    assert mixed_indices([10], [3], 5, 30, 7, True) == batch_indices(10, 5, 30, 7, True)
    assert mixed_indices([2, 3], [0.1, 0.2], 0, 6, 7, False) == [2, 0, 3, 4, 1, 2]
    assert Counter(row < 5 for row in mixed_indices([5, 5], [0.3, 0.7], 10**12, 10, 7, True))[True] == 3


def test_many_sets_that_are_read_row_by_row_are_each_shuffled_once():
    sizes, weights = [53] * 40, [1] * 40
    with patch.object(np.random, "PCG64", wraps=np.random.PCG64) as shuffles:
        rows = [mixed_indices(sizes, weights, position, 1, 7, True)[0] for position in range(200)]
    assert shuffles.call_count == 40 and rows == mixed_indices(sizes, weights, 0, 200, 7, True)


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "ppo", "dpo", "sft"])
def test_weights_give_the_shares_of_a_batch_whatever_the_sizes(algorithm):
    paths = [write("few.jsonl", rows("a", 2)), write("many.csv", rows("b", 14))]
    splits = load(paths, algorithm)

    def counts(position, **settings):
        config = data_config(paths, algorithm, **settings)
        return Counter(sources(splits.at(position, config.run.global_batch_size, config)))

    for position in (0, 8, 800):
        assert counts(position, global_batch_size=8, data_weights=[3, 1]) == {"few": 6, "many": 2}
    assert counts(16, global_batch_size=16) == {"few": 2, "many": 14}


def test_map_keys_applies_to_the_sets_that_have_its_columns():
    paths = [write("a.jsonl", rows("a")), write("b.jsonl", [{"task": "b", "answer": "old", "mine": "2"}])]
    splits = load(paths, map_keys={"prompt": "task", "response": "mine"})
    assert [prompt.label for prompt in splits.train] == ["1", "2"]
    assert splits.train_totals.columns == {"question", "answer", "chosen", "rejected", "task", "mine"}
    assert "a.jsonl has no column 'mine', so map_keys.response does not apply" in said(splits)
    with pytest.raises(UserError, match=r"no column 'mien', which map_keys\.response names"):
        load(paths, map_keys={"prompt": "task", "response": "mien"})


def test_split_cuts_each_set_and_no_trained_row_is_held_out_by_another():
    paths = [write("a.jsonl", rows("a", 4)), write("b.jsonl", rows("b", 7) + rows("a"))]
    splits = load(paths, split="3,1")
    assert splits.sizes == [3, 6]
    assert [(prompt.source, prompt.row["question"]) for prompt in splits.valid] == [("a", "a3"), ("b", "b6")]


def test_eval_iters_is_shared_among_the_validation_sets():
    train = write("train.jsonl", rows("t"))
    valid = [write(f"{name}.jsonl", rows(name, count)) for name, count in (("a", 9), ("b", 1), ("c", 9))]
    splits = load(train, valid_data_path=valid, eval_iters=2, global_batch_size=3)
    assert [prompt.row["question"] for prompt in splits.valid] == ["a0", "a1", "a2", "b0", "c0", "c1"]
    assert "eval_iters keeps 6 of 19 validation rows: 1 of 1 of b, 2 of 9 of c, 3 of 9 of a" in said(splits)
    assert "0 of 9 of c" in said(load(train, valid_data_path=valid, eval_iters=1, global_batch_size=2))
    assert "eval_iters" not in said(load(train, valid_data_path=valid, eval_iters=19, global_batch_size=1))


def test_a_source_that_eval_iters_cuts_from_one_file_is_named():
    valid = write("valid.jsonl", rows("a", 3, data_source="math") + rows("b", 2, data_source="code"))
    splits = load("", valid_data_path=valid, eval_iters=1, global_batch_size=2)
    assert sources(splits.valid) == ["math", "math"] and "0 of 2 of code" in said(splits)


def test_a_list_is_written_as_an_override_checked_and_saved(tmp_path, capsys):
    (tmp_path / "job.yaml").write_text("megatron_training: {stage: sft, load: model, data_path: [a, b, c]}")
    keys = ["data_path=[a.jsonl,lab/math:main:train]", "data_weights=[1,3]", "valid_data_path=[2024,b]"]
    overrides = [f"megatron_training.{key}" for key in keys]
    assert main(["check", "--config-name", "job", *overrides]) == 0
    assert "data a.jsonl (25%), lab/math:main:train (75%)" in capsys.readouterr().out
    config = load_config("job", tmp_path, overrides)
    (tmp_path / "saved.yaml").write_text(config.to_yaml())
    assert load_config("saved", tmp_path) == config and config.data.valid_paths == ("2024", "b")


@pytest.mark.parametrize(
    "paths", [{"a.jsonl": 1}, [{"path": "a", "weight": 1}], ["a", ""], ["a", None], [["a"]]]
)
def test_anything_else_than_paths_is_refused(paths):
    with pytest.raises(UserError, match="should be a path or a list of paths"):
        data_config(paths)


def test_a_list_from_python_may_hold_paths_rows_and_data_sets(tmp_path):
    sets = [Path(write("a.jsonl", rows("a"))), rows("b", 2), datasets.Dataset.from_list(rows("c"))]
    run = {"load": "model", "data_path": sets, "valid_data_path": [rows("d"), rows("e")]}
    written = WrittenConfig({"megatron_training": run}, tmp_path)
    splits = load_examples(load_config(str(written.file)), tokenizer())
    assert [prompt.row for prompt in splits.train] == rows("a") + rows("b", 2) + rows("c")
    assert splits.sources == ["a", "data_path_2", "data_path_3"] and len(set(sources(splits.valid))) == 2


@pytest.mark.parametrize(
    ("value", "written", "files", "expected"),
    [
        ("hush", "${oc.env:X}/math.jsonl", "hush/math.jsonl", "math b"),
        ("./hush/", "${oc.env:X}/b.jsonl", "hush/b.jsonl", "b.jsonl open/b"),
        ("hush/*.jsonl", "${oc.env:X}", "hush/a-0.jsonl hush/a-1.jsonl", "a a b"),
        ("hush", "${oc.env:X}/a-*", "hush/a-0.jsonl hush/a-1.jsonl", "a a b"),
        ("hush:train", "${oc.env:X}", "hush/train.jsonl", "$X b"),
        ("hush.jsonl", "${oc.env:X}", "hush.jsonl", "$X b"),
        ("hush", "set_${oc.env:X}.csv", "set_hush.csv", "set_$X.csv b"),
        ("hush", "${oc.env:X}", "hush/0.jsonl hush/1.jsonl", "$X $X b"),
        ("hush", "${oc.env:X}", "hush/code.jsonl hush/math.jsonl", "code math b"),
    ],
)
def test_no_source_or_place_holds_a_variables_value(tmp_path, monkeypatch, value, written, files, expected):
    monkeypatch.setenv("X", value)
    for name in (*files.split(), "open/b.jsonl"):
        write(name, rows(name))
    run = {"stage": "ray_grpo", "load": "model", "data_path": [written, "open/b.jsonl"]}
    Path("job.yaml").write_text(json.dumps({"megatron_training": run}))
    train = load_examples(load_config("job", tmp_path), tokenizer()).train
    assert sources(train) == expected.split()
    assert "$X" in train[0].place and not any("hush" in prompt.place for prompt in train)


def test_verify_takes_rows_from_every_set():
    config = data_config([write("a.jsonl", rows("a", 9)), write("b.jsonl", rows("b", 9))], "dpo")
    text = "".join(tokenizer().decode(sample.prompt) for sample in rows_batch(config, tokenizer()))
    assert "a0" in text and "b0" in text
