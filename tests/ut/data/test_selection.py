"""Empty rows and copies are dropped and counted."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.errors import UserError
from simulator.tiny_tokenizer import save_tiny_tokenizer

HANDLERS = {
    "grpo": "R1AlpacaStyleInstructionHandler",
    "sft": "AlpacaStyleInstructionHandler",
    "dpo": "AlpacaStylePairwiseHandler",
}


def row(number, **changes):
    return {"question": f"q{number}", "answer": str(number), "chosen": "yes", "rejected": "no"} | changes


def user(content):
    return [{"role": "user", "content": content}]


def verl_row(number, **changes):
    """As in DAPO-Math-17k, whose copies also share their index."""
    fields = {"prompt": user(f"q{number}"), "reward_model": {"ground_truth": str(number), "style": "rule"}}
    return fields | {"extra_info": {"index": f"id{number}"}} | changes


def write(file, rows):
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    elif file.suffix == ".csv":
        with file.open("w", newline="") as stream:
            csv.writer(stream).writerows([rows[0], *(each.values() for each in rows)])
    else:
        file.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return str(file)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = save_tiny_tokenizer(folder)
    tokenizer.name_or_path = str(folder)
    return tokenizer


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(rows, algorithm="grpo", suffix=".jsonl", rl=None, **settings):
        data = write(tmp_path / f"rows{suffix}", rows) if isinstance(rows, list) else rows
        run = {"load": "model", "data_path": data, "prompt_type": "empty", **settings}
        config = config_from_dict({"megatron_training": run, "rl_config": rl}, algorithm)
        return load_examples(config, tokenizer)

    return load


@pytest.fixture
def prompts(tokenizer):
    def prompts(examples):
        return " ".join(tokenizer.decode(e.ids if hasattr(e, "ids") else e.prompt) for e in examples)

    return prompts


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(
    ("algorithm", "column"),
    [
        *((algorithm, "question") for algorithm in HANDLERS),
        *((algorithm, "answer") for algorithm in ("grpo", "dapo", "ppo")),
    ],
)
def test_rows_with_an_empty_cell_are_dropped_and_counted(load, prompts, algorithm, column, suffix):
    gaps = [row(9 - number, **{column: gap}) for number, gap in enumerate([None, "", " \u3000"])]
    splits = load([row(0), *gaps, row(1), row(2), row(3)], algorithm, suffix)
    assert prompts(splits.train) == "q0 q1 q2 q3"
    [notice] = splits.notices
    assert "dropped 3 of 7 rows with an empty" in notice
    assert {".jsonl": "line 2", ".csv": "line 3", ".parquet": "row 2"}[suffix] in notice


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize(("algorithm", "column"), [("sft", "answer"), ("dpo", "chosen"), ("dpo", "rejected")])
def test_a_missing_reply_is_dropped_and_an_empty_string_is_kept(load, prompts, algorithm, column, suffix):
    splits = load([row(0), row(1, **{column: None}), row(2, **{column: ""}), row(3)], algorithm, suffix)
    is_stated = suffix != ".csv"  # where a blank cell is all that a spreadsheet can write for a gap
    assert prompts(splits.train) == ("q0 q2 q3" if is_stated else "q0 q3")
    assert any(f"dropped {2 - is_stated} of 4 rows with an empty" in notice for notice in splits.notices)
    assert any("replies are empty strings" in notice for notice in splits.notices) == is_stated


@pytest.mark.parametrize(
    "changes",
    [
        *(
            {"prompt": prompt}
            for prompt in (None, [], user(""), user(None), [{"from": "human", "value": None}])
        ),
        {"prompt": [{"role": "system", "content": "Be brief."}, *user(" ")]},
        *({"reward_model": {"ground_truth": label}} for label in (None, "", [], [None], [""], float("nan"))),
        {"reward_model": None},
    ],
    ids=str,
)
@pytest.mark.parametrize("map_keys", [{}, {"response": "reward_model"}])
def test_an_empty_part_within_a_cell(load, prompts, changes, map_keys):
    assert prompts(load([verl_row(0), verl_row(1, **changes)], map_keys=map_keys).train) == "q0"


def test_zero_and_false_are_labels(load):
    assert [p.label for p in load([row(0, answer=0), row(1, answer=False)]).train] == ["0", "false"]


@pytest.mark.parametrize(("rows", "most"), [(2, 1), (20, 5), (200, 20)])
def test_many_empty_rows_stop_the_run(load, rows, most):
    def with_gaps(count):
        return [row(number, answer="" if number < count else "1") for number in range(rows)]

    assert len(load(with_gaps(most)).train) == rows - most
    with pytest.raises(UserError, match=rf"line 1: the label 'answer' is empty.*\n{most + 1} of the {rows} "):
        load(with_gaps(most + 1))


@pytest.mark.parametrize("title", [None, "Total", "Grand total:", "合计"])
def test_a_total_row_is_no_held_out_row(load, prompts, tmp_path, title):
    rows = [*map(row, range(4)), row(6, question=title)]
    assert prompts(load(rows, suffix=".csv", split="3,1").valid) == "q3"
    assert prompts(load(rows, valid_data_path=write(tmp_path / "valid.csv", rows[3:])).valid) == "q3"


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("algorithm", HANDLERS)
def test_copies_are_dropped_unless_they_are_meant(load, prompts, algorithm, suffix):
    rows = [row(1), row(0), row(1), row(2), row(0), row(1, answer="other")]
    splits = load(rows, algorithm, suffix)
    assert prompts(splits.train) == "q1 q0 q2 q1"
    assert "dropped 2 of 6 rows" in splits.notices[0] and "keep_duplicates" in splits.notices[0]
    splits = load(rows, algorithm, suffix, keep_duplicates=True)
    assert (prompts(splits.train), splits.notices) == ("q1 q0 q1 q2 q0 q1", [])


def test_copies_are_never_tokenised(load, tokenizer, monkeypatch):
    texts, encode = [], type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer),
        "__call__",
        lambda self, text, **keys: texts.append(text) or encode(self, text, **keys),
    )
    load([verl_row(number) for number in range(3)] * 100, suffix=".parquet")
    assert texts == ["q0", "q1", "q2"]


@pytest.mark.parametrize("keep", [False, True])
def test_no_copy_crosses_a_split(load, prompts, keep):
    splits = load([verl_row(number) for number in range(5)] * 2, split="3,1,1", keep_duplicates=keep)
    assert prompts(splits.train).split() == ["q0", "q1", "q2"] * (1 + keep)
    assert prompts(splits.valid).split() == ["q3"] * (1 + keep)


@pytest.mark.parametrize("algorithm", HANDLERS)
def test_a_training_row_under_another_id_is_not_held_out(load, prompts, algorithm):
    splits = load([row(n, id=index) for index, n in enumerate([0, 1, 0, 2])], algorithm, split="1,1")
    assert (prompts(splits.train), prompts(splits.valid)) == ("q0 q1", "q2")
    assert "dropped 1 of 2 validation rows: a training row has the same text" in splits.notices[0]


def test_rows_that_only_a_verifier_tells_apart_are_all_kept(load):
    rows = [{"prompt": "Play.", "level": level} for level in range(4)]
    splits = load(rows, rl={"verifier_function": ["game.py:score"]}, split="1,1")
    assert [prompt.row for prompt in (*splits.train, *splits.valid)] == rows


@pytest.mark.parametrize("algorithm", HANDLERS)
def test_preprocessing_drops_the_same_rows(load, prompts, tokenizer, tmp_path, capsys, algorithm):
    long = "x" * 2000  # numpy prints only the ends of such an array
    rows = [
        row(0),
        row(1, answer=None, chosen=None),
        row(0),
        *(row(2, question=long + c + long) for c in "ab"),
    ]
    job = {
        "input": write(tmp_path / "raw.csv", rows),
        "output_prefix": str(tmp_path / "data"),
        "tokenizer_name_or_path": tokenizer.name_or_path,
        "handler_name": HANDLERS[algorithm],
        "dataset_additional_keys": ["labels"],
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    limits = {"seq_length": 5000, "rl": {"max_prompt_length": 5000}}
    for keep, written in (("false", 3), ("true", 4)):
        assert main(["preprocess", str(tmp_path / "job.yaml"), f"keep_duplicates={keep}"]) == 0
        said = capsys.readouterr().out
        assert "dropped 1 of 4 rows with an empty" in said and f"Wrote {written} rows" in said
        assert len(load(job["output_prefix"], algorithm, keep_duplicates=True, **limits).train) == written
        assert len(load(job["output_prefix"], algorithm, **limits).train) == 3
