"""No row of a table is lost or merged without a message."""

import json

import pytest

from tests.support.data_files import ROWS, read, save, table, workbook
from tests.support.loading import load, said, write

LATE_HEADER = [["task", "answer"], ["a", "1"], ["prompt", "output"], ["b", "2"]]
CASES = {
    "stray.csv": (
        'question,answer\n"Hello,1\nfoo,2\n\n5",3\nx,4\n',
        "line 2: quotes make one row of 4 lines",
    ),
    "stray.tsv": ('question\tanswer\nx\t4\n"Hello\t1\n5"\t3\n', "line 3: quotes make one row of 2 lines"),
    "late.csv": (table(header=LATE_HEADER[0], rows=LATE_HEADER[1:]), "left out 2 row(s) above the header"),
    "late.xlsx": (workbook(Sums=LATE_HEADER), "left out 2 row(s) above the header"),
    "two.json": (json.dumps({"data": ROWS, "test": ROWS[:2]}), "under 'data', not the 2 under 'test'"),
}


@pytest.mark.parametrize("name", CASES)
def test_rows_that_are_left_out_or_merged_are_named(tmp_path, name):
    content, message = CASES[name]
    assert message in said(load(str(save(tmp_path / name, content))))


def test_a_cell_of_several_lines_is_no_cause_for_a_message(tmp_path):
    rows, notes = [("Hi, there\nadd these", "1"), ("Sum:\nquestion,answer\n1,2", "3")], []
    assert (read(save(tmp_path / "a.csv", table(rows=rows)), notes), notes) == (rows, [])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [{"role": "user", "content": "q"}], "answer": ["1"]},
        {"prompt": {"role": "user", "content": "q"}, "reward_model": {"ground_truth": "1"}},
    ],
)
def test_a_file_of_one_row_is_no_table(tmp_path, row):
    assert [prompt.row for prompt in load(write(str(tmp_path / "a.json"), [row])).train] == [row]


def test_a_held_out_file_that_is_also_trained_on_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("data/a.jsonl", ROWS[:1])
    splits = load("data/*.jsonl", valid_data_path=write("./data/b.jsonl", ROWS[1:]))
    assert "rows of b.jsonl are read twice: for data_path data/*.jsonl and for valid_data_path" in said(
        splits
    )
