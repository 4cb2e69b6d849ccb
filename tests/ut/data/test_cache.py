"""A second start takes its examples from the cache, and never stale ones."""

import json
import os
from datetime import datetime
from pathlib import Path

import datasets
import numpy as np
import pytest
from transformers import AutoTokenizer

from mindspeed_rl_port.config.from_python import WrittenConfig
from mindspeed_rl_port.config.load import config_from_dict, load_config
from mindspeed_rl_port.data import cache, indexed, row_source
from mindspeed_rl_port.data.example_builder import ExampleBuilder
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.data.row_reader import Reading
from simulator.tiny_tokenizer import CHATML, save_tiny_tokenizer

ROWS = [{"question": "q" * (n + 1), "answer": n, "chosen": "y", "rejected": "n"} for n in (0, 0, 1, 2, 3)]
DATED = "{% if strftime_now is defined %}{{ strftime_now('%d %b') }}{% endif %}" + CHATML
TODAY, TOMORROW = Reading(datetime(2030, 1, 1)), Reading(datetime(2030, 1, 2))


def write(name, rows):
    """The file's time stays the same, as after `cp -p`."""
    Path(name).write_text(json.dumps(rows))
    os.utime(name, (0, 0))


def write_template(text):
    write("templates.json", [{"name": "mine", "format_user": {"slots": [text + "{{content}}"]}}])


def write_preprocessed(token):
    indexed.write_rows(Path("ids"), ["input_ids", "labels"], [{"input_ids": [token], "labels": [20]}])


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives what a new process would load, and whether it tokenised anything."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MSRL_CACHE", "cache")
    save_tiny_tokenizer("tokenizer")
    write("rows.json", ROWS)
    write("valid.json", ROWS[1:])
    write_template("a")
    write_preprocessed(30)
    built, build = [], ExampleBuilder.example
    monkeypatch.setattr(ExampleBuilder, "example", lambda self, row: built.append(row) or build(self, row))

    def start(algorithm="grpo", reading=TODAY, rl=None, edit=None, template=CHATML, **settings):
        tokenizer = AutoTokenizer.from_pretrained("tokenizer")
        tokenizer.chat_template = template
        if edit:
            edit(tokenizer)
        run = {"load": "model", "data_path": "rows.json", "valid_data_path": "valid.json", **settings}
        built.clear()
        config = config_from_dict({"megatron_training": run, "rl_config": rl}, algorithm)
        splits = load_examples(config, tokenizer, reading)
        parts = [
            [{k: np.asarray(v).tolist() for k, v in vars(e).items()} for e in part]
            for part in (splits.train, splits.valid)
        ]
        totals = [vars(splits.train_totals), vars(splits.valid_totals), splits.sizes]
        return (*parts, splits.summary + splits.notices, tokenizer.eos_token, totals), bool(built)

    return start


def entries():
    return sorted(Path("cache").iterdir())


@pytest.mark.parametrize("algorithm", ["grpo", "sft", "dpo"])
def test_a_second_start_tokenises_nothing_and_says_the_same(start, algorithm):
    def as_a_base_model(tokenizer):
        tokenizer.eos_token = "<|endoftext|>"

    settings = {"prompt_type": "qwen", "seq_length": 60, "edit": as_a_base_model}
    first, tokenised = start(algorithm, **settings)
    assert tokenised and first[3] == "<|im_end|>"
    assert all(
        text in "".join(first[2]) for text in ("prompt = 'question'", "as the model sees", "dropped 1 of")
    )
    assert start(algorithm, TOMORROW, **settings) == (first, False)


MINE = {"prompt_type": "mine", "prompt_type_path": "templates.json"}
CHANGES = {  # the first start's settings, and then other settings or an edit
    "rows": ({}, lambda: write("rows.json", [*ROWS[:-1], ROWS[-1] | {"answer": 4}])),
    "held-out rows": ({}, lambda: write("valid.json", ROWS[:0:-1])),
    "template file": (MINE, lambda: write_template("b")),
    ".bin": ({"data_path": "ids"}, lambda: write_preprocessed(31)),
    "a glob's files": ({"data_path": "r*.json"}, lambda: write("r2.json", [ROWS[0] | {"answer": 9}])),
    "a listed file": ({"data_path": ["ids", "rows.json"]}, lambda: write("rows.json", ROWS[:3])),
    "a list's order": ({"data_path": ["rows.json", "ids"]}, {"data_path": ["ids", "rows.json"]}),
    "system prompt": ({"system_prompt": "a"}, {"system_prompt": "b"}),
    "template's options": (
        {"template": "{{ mood }}" + CHATML, "chat_template_kwargs": {"mood": "a"}},
        {"chat_template_kwargs": {"mood": "b"}},
    ),
    "chat template": ({}, {"template": "x" + CHATML}),
    "date": ({"template": DATED}, {"reading": TOMORROW}),
    "every row": ({}, {"reading": Reading(TODAY.now, every_row=True)}),
    "vocabulary": ({}, {"edit": lambda tokenizer: tokenizer.add_tokens(["qq"])}),
    "EOS": (
        {"algorithm": "sft", "prompt_type": "empty"},
        {"edit": lambda tokenizer: setattr(tokenizer, "eos_token", "<unk>")},
    ),
    "special tokens": ({}, {"edit": lambda tokenizer: setattr(tokenizer, "split_special_tokens", True)}),
    "algorithm": ({"algorithm": "sft"}, {"algorithm": "dpo"}),
    "columns": ({}, {"map_keys": {"response": "chosen"}}),
    "prompt limit": ({}, {"rl": {"max_prompt_length": 22}}),
    "held-out limit": ({"eval_iters": 1, "global_batch_size": 1}, {"global_batch_size": 2}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_whatever_changes_the_examples_is_noticed(start, name):
    settings, change = CHANGES[name]
    first, _ = start(**settings)
    assert start(**settings) == (first, False)
    second, tokenised = start(**settings | (change() or {} if callable(change) else change))
    assert tokenised and second[:2] != first[:2]


def test_other_weights_are_shown_as_they_are(start):
    for weights, shown in (([1, 3], "25% from"), ([1, 4], "20% from")):
        assert shown in "".join(start(data_path=["rows.json", "ids"], data_weights=weights)[0][2])


def test_a_second_start_goes_through_no_training_example(start, monkeypatch):
    """Its digest, its length and its source are cached too, since 100,000 examples take seconds to open."""
    config = config_from_dict({"megatron_training": {"load": "model", "data_path": "rows.json"}})
    first = load_examples(config, AutoTokenizer.from_pretrained("tokenizer"))
    monkeypatch.setattr(cache.StoredItems, "__getitem__", lambda *_: pytest.fail("an example was opened"))
    second = load_examples(config, AutoTokenizer.from_pretrained("tokenizer"))
    assert (second.train_totals.digest, second.longest) == (first.train_totals.digest, 23)


@pytest.mark.parametrize("given", [list, datasets.Dataset.from_list])
def test_rows_from_python_are_cached_by_what_they_hold(start, tmp_path, given):
    for call, (rows, kept) in enumerate([(ROWS, 1), (ROWS, 1), (ROWS[:3], 2)]):
        (folder := tmp_path / f"call {call}").mkdir()
        written = WrittenConfig({"megatron_training": {"load": "model", "data_path": given(rows)}}, folder)
        config = load_config(str(written.file)).replace(references=written.references)
        splits = load_examples(config, AutoTokenizer.from_pretrained("tokenizer"))
        assert ([prompt.row for prompt in splits.train], len(entries())) == (rows[1:], kept)


def test_a_file_that_a_card_moves_to_another_split_is_noticed(start):
    def prompts_by_split(train, test):
        splits = [{"split": "train", "path": train}, {"split": "test", "path": test}]
        config = {"config_name": "x", "data_files": splits}
        Path("set/README.md").write_text(f"---\nconfigs:\n- {config}\n---\n")
        return [len(part) for part in start(data_path="set", valid_data_path="set")[0][:2]]

    Path("set").mkdir()
    for name, row in zip("abc", ROWS[2:], strict=True):
        write(f"set/{name}.json", [row])
    assert prompts_by_split(["a.json", "b.json"], ["c.json"]) == [2, 1]
    assert prompts_by_split(["a.json"], ["b.json", "c.json"]) == [1, 2]


def test_other_code_starts_afresh(start, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "cache.py"))
    for code in ("1", "2"):
        Path("chat.py").write_text(code)
        assert [start()[1], start()[1]] == [True, False]


def test_a_file_that_changes_while_it_is_read_is_not_cached(start, monkeypatch):
    select = ExampleBuilder.select
    with monkeypatch.context() as patch:
        patch.setattr(
            ExampleBuilder,
            "select",
            lambda *given, **named: write("rows.json", ROWS[:1]) or select(*given, **named),
        )
        start()
    write("rows.json", ROWS)
    assert len(start()[0][0]) == 4


def test_what_cannot_be_fingerprinted_is_not_cached(start):
    def with_its_own_code(tokenizer):
        tokenizer.__class__ = type("Remote", (type(tokenizer),), {"__module__": "transformers_modules.x"})

    start(edit=with_its_own_code)
    start(template="{% set form = '%d' %}{{ strftime_now(form) }}" + CHATML)
    assert not Path("cache").exists()


def test_a_damaged_or_foreign_entry_is_replaced(start, monkeypatch):
    first, _ = start()
    [entry] = entries()
    whole = entry.read_bytes()
    for content in (
        b"",
        whole[:-30],
        b"qqqx".join(whole.split(b"qqqq", 1)),
        b"qqqx".join(whole.rsplit(b"qqqq", 1)),
    ):
        entry.write_bytes(content)
        assert [start(), start()] == [(first, True), (first, False)]
    monkeypatch.setattr(os, "getuid", lambda: entry.stat().st_uid + 1)
    assert start() == (first, True)


def test_a_cache_that_cannot_be_written_costs_only_a_notice(start):
    Path("cache").write_text("a file")
    (train, _, notices, *_), _ = start()
    assert len(train) == 4 and "Set MSRL_CACHE" in notices[-1]


def test_the_entry_that_was_used_longest_ago_makes_room(start, monkeypatch):
    for length in (100, 101):
        start(seq_length=length)
    monkeypatch.setattr(cache, "MOST_BYTES", int(2.5 * entries()[0].stat().st_size))
    for entry in entries():
        os.utime(entry, (0, 0))
    Path("cache/mine.txt").write_text("x" * cache.MOST_BYTES)
    assert [start(seq_length=length)[1] for length in (100, 102, 100, 101)] == [False, True, False, True]
    assert len(entries()) == 3 and Path("cache/mine.txt").exists()


def test_a_slow_first_start_shows_its_progress_in_whole_lines(start, monkeypatch, capsys):
    monkeypatch.setattr(row_source, "PROGRESS_SECONDS", 0)
    start()
    lines = capsys.readouterr().out.split("\n")
    assert {"Checked 5 rows, up to rows.json, row 5.", "Tokenised 2 rows, up to rows.json, row 3."} < set(
        lines
    )
