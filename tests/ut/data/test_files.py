"""Files as people save them give the clean file's rows."""

import gzip
import json
import tracemalloc
from datetime import date

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.data import cache
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.data.row_source import RowSource
from mindspeed_rl_port.data.text import LONGEST_ROW
from mindspeed_rl_port.errors import UserError
from simulator.tiny_tokenizer import save_tiny_tokenizer
from tests.support.data_files import CLEAN, LINES, ROWS, UNTIDY, arrow, read, save, table, workbook


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_file_reads_as_the_clean_one(tmp_path, name):
    notes = []
    assert read(save(tmp_path / name, UNTIDY[name]), notes) == CLEAN
    assert ["gb18030" in note for note in notes] == [True] * (name in ("gbk.jsonl", "chinese-excel.csv"))


def test_other_ways_to_write_a_cell(tmp_path):
    assert read(save(tmp_path / "a.tsv", 'question\tanswer\n"Hi" he said\t1\n')) == [('"Hi" he said', "1")]
    assert read(save(tmp_path / "a.csv", "question,answer\ncafé?,1\n".encode("cp1252"))) == [("café?", "1")]
    kind = pyarrow.struct([("ground_truth", pyarrow.float32())])
    rows = pyarrow.table({"prompt": ["q"], "reward_model": pyarrow.array([{"ground_truth": 0.1}], kind)})
    assert read(save(tmp_path / "a.parquet", arrow("parquet", rows))) == [("q", "0.1")]


@pytest.mark.parametrize(
    "line", ["question,answer,label", "| input | output | label |", "input;output;label"]
)
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", [("question", "answer"), ("question", "gold"), ("question",)])
def test_a_line_in_a_quoted_cell_is_never_the_header(tmp_path, line, delimiter, header):
    rows = [(f"q{n}" if n != 9 else f"Sum this:\n{line}\n1,2,3", str(n))[: len(header)] for n in range(21)]
    file = save(tmp_path / "a.csv", "My sums\n" + table(delimiter, header, rows))
    source = RowSource(str(file), {"question", "answer", "label", "input", "output"}, print)
    assert [tuple(row.values.values()) for row in source] == rows


def test_a_row_of_known_names_is_not_the_header(tmp_path):
    rows = [("q", "1", ""), ("input", "output", "label")]
    file = save(tmp_path / "a.csv", table(header=("question", "answer", "note"), rows=rows))
    assert len(list(RowSource(str(file), {"question", "answer", "label", "input", "output"}, print))) == 2


def test_a_workbook_gives_its_table_as_excel_shows_it(tmp_path):
    header, notes = ["question", "answer"], []
    rows = [header, ["a_x000D_\nb", 0.1 + 0.7], [12, 10**12], ["c", False], ["d", 0]]
    assert read(save(tmp_path / "a.xlsx", workbook(About=[["Hello"]], Sums=rows, Empty=[])), notes) == [
        ("a\r\nb", "0.8"),
        ("12", "1000000000000"),
        ("c", "false"),
        ("d", "0"),
    ]
    assert notes[0].endswith("reading the sheet Sums, not About.")
    for label, message in (("#N/A", "found no label"), (date(2030, 1, 2), "must hold text or a number")):
        with pytest.raises(UserError, match=f"a.xlsx, row 2: .*{message}"):
            read(save(tmp_path / "a.xlsx", workbook(Sums=[header, ["q", label]])))


@pytest.mark.parametrize("form", ["data", "columns"])
def test_a_table_in_one_object_may_be_longer_than_a_row(tmp_path, form):
    rows = [{"question": "x" * (LONGEST_ROW // 8), "answer": str(number)} for number in range(9)]
    columns = {name: {number: row[name] for number, row in enumerate(rows)} for name in rows[0]}
    text = json.dumps({"tags": ["a"], "data": rows, "version": 1} if form == "data" else columns, indent=1)
    assert read(save(tmp_path / "a.json", text)) == [tuple(row.values()) for row in rows]
    with pytest.raises(UserError, match="broken JSON"):
        read(save(tmp_path / "a.json", text[:-1]))
    with pytest.raises(UserError, match="line 1: the row is over the limit"):
        read(
            save(
                tmp_path / "a.json", json.dumps({"question": [row["question"] for row in rows], "answer": 1})
            )
        )


def test_an_array_on_one_line_is_never_held_whole(tmp_path):
    text = json.dumps([{"question": "x" * 1000}] * 10_000)
    source = RowSource(str(save(tmp_path / "a.json", text[:-1] + "?")), (), print)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"line 1, column {len(text)}: broken JSON"):
            all(source)
        assert tracemalloc.get_traced_memory()[1] < len(text) / 10
    finally:
        tracemalloc.stop()


BROKEN = {
    "wide.csv": ("question,answer\nq,1\n1, 2 or 3?,2\n", r"line 3: 3 cell\(s\), but the header has 2"),
    "footer.csv": (table() + "Total: 3\n", r"line 6: 1 cell\(s\)"),
    "open-quote.csv": ('Title\nquestion,answer\n"q,1\nr,2\n', "line 3: a quoted cell does not end"),
    "twice.csv": ("question,answer,answer\nq,1,2\n", "two columns are called 'answer'"),
    "two-cases.csv": ("question,Answer,ANSWER\nq,1,2\n", "line 2: 'Answer' and 'ANSWER' could both"),
    "comma.csv": ("question;answer\nq;1,5\n", "line 2: .* '1,5' may be a decimal point"),
    "rounded.csv": ("question,answer\nq,1.23457E+11\n", "line 2: .* may have lost digits"),
    "code.csv": (table(rows=[("[{'role': open('x', 'w')}]", 1)]), "line 2: .* is not whole JSON"),
    "one-bad-byte.csv": (table().encode() + b"\xe9,1\n", "line 6: the text is not UTF-8"),
    "cut.json": (json.dumps(ROWS)[:-1], "broken JSON"),
    "cut-line.jsonl": ('{"question": "x"\n' + LINES, "line 2, column 1: .* starts on line 1"),
    "cut.jsonl.gz": (UNTIDY["lines.jsonl.gz"][:-9], "Cannot read"),
    "cut.arrow": (arrow("stream")[:-40], "not a whole Arrow file"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "cut.xlsx": (UNTIDY["book.xlsx"][:-40], "not a whole Excel file"),
    **{
        name: (UNTIDY[name][:-5], "Cannot read")
        for name in ("lines.jsonl.zst", "lines.jsonl.bz2", "table.csv.xz")
    },
    "book.csv": (b"PK\x03\x04", "Excel workbook"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_or_ambiguous_file_gives_place_and_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{message}|{message}.*{name}"):
        read(save(tmp_path / name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.csv", "lines.csv", "a.parquet"])
def test_a_row_over_the_limit_is_refused(tmp_path, name):
    rows = [
        ROWS[2],
        {"question": ("x" * 99 + "\n" if name == "lines.csv" else "x" * 100) * (LONGEST_ROW // 99)},
    ]
    content = {
        "jsonl": lambda: "\n".join(map(json.dumps, rows)),
        "gz": lambda: gzip.compress(json.dumps(rows).encode()[:-5], 1),
        "csv": lambda: table(rows=[(rows[1]["question"], 1)]),
        "parquet": lambda: arrow("parquet", rows),
    }[name.rpartition(".")[2]]()
    with pytest.raises(UserError, match=r"(line|row) [12]: the row is over the limit of 8 MiB"):
        read(save(tmp_path / name, content))


def labels(source, **options):
    return [label for _, label in read(source, **options)]


def repository(folder, *names):
    """Each file holds one row, whose label is the file's name."""
    for name in names:
        save(folder / name, json.dumps({"question": "q", "answer": name}))
    return folder


def test_a_folder_keeps_its_splits_apart(tmp_path):
    folder, notes = (
        repository(tmp_path / "a", "train-1.json", "train-0.json", "contest.json", "test.json"),
        [],
    )
    assert labels(folder, notes=notes) == ["contest.json", "train-0.json", "train-1.json"]
    assert "not the split test" in notes[0]
    assert labels(folder, held_out=True) == labels(f"{folder}:test") == ["test.json"]
    with pytest.raises(UserError, match="has the splits train, test"):
        read(f"{folder}:dev")
    saved = repository(tmp_path / "b", "dataset_dict.json", "train/state.json", "test/x.json")
    save(saved / "train" / "data-00000-of-00002.arrow", arrow("stream"))
    assert read(saved, notes) == CLEAN
    assert "only 1 of its 2 shards" in notes[-1]


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("trainset.jsonl", "testset.jsonl"),
        ("gsm8ktrain.jsonl", "gsm8ktest.jsonl"),
        ("train.jsonl", "evals.jsonl"),
        ("train.jsonl", "validate.jsonl"),
        ("训练.jsonl", "测试.jsonl"),
        ("TrainData.json", "DevData.json"),
        ("gsmTrain.json", "gsmTest.json"),
        ("training_set.json", "testing_set.json"),
        ("latest.json", "holdout.json"),
        ("devices.json", "evaluation.json"),
        ("训练集.json", "测试集.json"),
        ("trainset/a.json", "valset/a.json"),
        ("train_data/train.json", "train_data/test.json"),
        ("evaluation/train.json", "evaluation/test.json"),
        ("data/train_sft-00000-of-00001.json", "data/test_sft-00000-of-00001.json"),
    ],
)
def test_held_out_files_are_never_trained_on(tmp_path, train, held_out):
    folder = repository(tmp_path, train, held_out)
    assert labels(folder) == labels(f"{folder}:train") == [train]
    assert labels(folder, held_out=True) == [held_out]


@pytest.mark.parametrize(
    ("form", "splits"),
    [
        ("{}.jsonl", ("train_sft", "train_gen")),
        ("data/{}-00000-of-00001.json", ("train_sft", "train_gen", "test_sft")),
        ("{}/data-00000-of-00001.json", ("train_easy", "train_hard")),
    ],
)
def test_splits_of_one_kind_are_not_merged(tmp_path, form, splits):
    folder = repository(tmp_path, *map(form.format, splits))
    with pytest.raises(UserError, match=f"has the splits {', '.join(sorted(splits))}. Name one"):
        read(folder)
    assert [labels(f"{folder}:{split}") for split in splits] == [[form.format(split)] for split in splits]


@pytest.mark.parametrize("part", ["eval", "val", "dev", "test", "holdout"])
def test_a_part_that_is_kept_from_training_is_a_split_of_its_own(tmp_path, part):
    folder = repository(tmp_path, "train.jsonl", f"train_{part}.jsonl", "test.jsonl")
    assert (labels(folder), labels(folder, held_out=True)) == (["train.jsonl"], ["test.jsonl"])
    assert labels(f"{folder}:train_{part}") == [f"train_{part}.jsonl"]


def test_the_parts_of_one_split_stay_together(tmp_path):
    parts = ["train_algebra.json", "train_general.json", "train_sft.json"]
    assert labels(repository(tmp_path / "a", *parts)) == parts
    shards = [f"data/{name}.json" for name in ("train-00000-of-00002", "train-00001-of-00002")]
    assert labels(repository(tmp_path / "b", *shards, "data/hard-00000-of-00001.json")) == shards


@pytest.mark.parametrize(
    "parts",
    [
        ["algebra.json", "hypothesis_testing.json"],
        ["algebra.json", "expression_evaluation.json"],
        ["easy.json", "unitTest.json"],
        ["train_code-00000-of-00001.json", "train_math-00000-of-00001.json"],
        ["train-00000-of-00001.json", "train_extra-00000-of-00001.json"],
    ],
)
def test_files_that_the_first_release_trained_on_together_still_are(tmp_path, parts):
    assert labels(repository(tmp_path, *parts)) == parts


def test_folders_below_a_loose_word_stay_subsets(tmp_path):
    folder = repository(tmp_path, "trainset/code/a.json", "trainset/math/b.json")
    assert labels(f"{folder}:trainset/math") == ["trainset/math/b.json"]
    with pytest.raises(UserError, match="has the subsets trainset/code, trainset/math"):
        read(folder)


def test_a_glob_reads_what_it_matches(tmp_path):
    names, notes = ["a/train.json", "b/c/train.json", "b/test.json", "x[1].json"], []
    folder = repository(tmp_path, *names, "b/state.json")
    assert labels(folder / "**/train.*", notes=notes) == names[:2] and not notes
    assert labels(folder / "[ab]/*.json", notes=notes) == [names[0], names[2]]
    assert "matches files of the splits test, train" in notes[0]
    assert labels(folder / "x[1].json") == names[3:]
    with pytest.raises(UserError, match=r"There is no .*\*\.csv"):
        read(folder / "*.csv")


def test_what_the_datasets_library_saves_is_read(tmp_path):
    from datasets import Dataset, DatasetDict

    rows = Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "one", num_shards=2)
    DatasetDict(train_sft=rows.select([2, 0]), train_gen=rows).save_to_disk(tmp_path / "two")
    assert read(tmp_path / "one") == read(tmp_path / "one", held_out=True) == CLEAN
    assert read(f"{tmp_path}/two:train_sft") == [CLEAN[2], CLEAN[0]]


def load(tmp_path, content, template=None, limit=512):
    tokenizer = save_tiny_tokenizer(tmp_path / "tokenizer")
    tokenizer.chat_template = template or tokenizer.chat_template
    run = {"load": "model", "data_path": str(save(tmp_path / "a.jsonl", content))}
    config = config_from_dict({"megatron_training": run, "rl_config": {"max_prompt_length": limit}})
    return load_examples(config, tokenizer)


def test_the_length_limit_counts_what_the_template_adds(tmp_path):
    rows = [json.dumps({"question": "x" * length, "answer": 1}) for length in (3, 4, 10)]
    template = "Tools: none.{{ messages[0].content }}"  # 12 more tokens
    splits = load(tmp_path, "\n".join(rows), template, limit=16)
    assert [len(prompt.ids) for prompt in splits.train] == [15]
    assert "dropped 2 of 3" in splits.notices[0]
    with pytest.raises(UserError, match="no training row is left"):
        load(tmp_path, "\n".join(rows[1:]), template, limit=16)


def test_a_chat_template_runs_no_code(tmp_path):
    marker = tmp_path / "ran"
    with pytest.raises(UserError, match="chat template refused"):
        load(tmp_path, LINES, f"{{{{ cycler.__init__.__globals__.os.mkdir('{marker}') }}}}x")
    assert not marker.exists()


def test_a_deeply_nested_row_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"line 1: the row is nested past the limit of 64"):
        load(tmp_path, '{"question": "q", "answer": 1, "x": ' + "[" * 600 + "]" * 600 + "}")


def test_examples_are_the_same_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 100)
    train = load(tmp_path, LINES).train
    assert [prompt.row for prompt in train] == ROWS
    assert [prompt.label for prompt in (train[-1], train[0], *train[1:])] == ["007", "0.1", "7", "007"]
