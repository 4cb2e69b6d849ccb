"""Files as people save them give the clean file's rows."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.data import store
from mindspeed_rl_port.data.columns import Columns
from mindspeed_rl_port.data.example_builder import build_each
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.data.row_source import RowSource
from mindspeed_rl_port.data.text import LONGEST_ROW
from mindspeed_rl_port.errors import UserError
from tests.support.tiny_tokenizer import save_tiny_tokenizer

CLEAN = [('"Half" of 1, then;\nmore', "0.1"), ("三加四等于多少", "7"), ("Agent", "007")]
ROWS = [{"question": question, "answer": answer} for question, answer in CLEAN]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer"), rows=CLEAN, **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def arrow(kind, rows=ROWS):
    data, sink = pyarrow.Table.from_pylist(rows) if isinstance(rows, list) else rows, io.BytesIO()
    writers = {"file": pyarrow.ipc.new_file, "stream": pyarrow.ipc.new_stream}
    with writers.get(kind, pyarrow.parquet.ParquetWriter)(sink, data.schema) as writer:
        writer.write_table(data)
    return sink.getvalue()


def user(question):
    return [{"role": "user", "content": question}]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(source, notes=None, held_out=False):
    def question_and_label(row):
        columns = Columns(row.values, {})
        [message] = columns.prompt()
        return message["content"], columns.label(True)

    note = ([] if notes is None else notes).append
    return list(
        build_each(RowSource(str(source), {"question", "answer"}, note, held_out), question_and_label)
    )


VERL = [{"prompt": user(q), "reward_model": {"style": "rule", "ground_truth": a}} for q, a in CLEAN]
UNTIDY = {
    "plain.csv": table(),
    "semicolons.CSV": table(";").replace("\n", "\r\n").encode("utf-8-sig"),
    "hint.csv": "sep=;\n" + table(";", quoting=csv.QUOTE_ALL),
    "title.csv": 'Question\n"Sums, and more; week 3",\n,\n\n'
    + table(header=(" Question ", "ANSWER"))
    + " ,\n\n",
    "index.csv": table(header=("", "question", "answer", ""), rows=[(1, *row) for row in CLEAN]),
    "floats.csv": table().replace(",7", ",7.0"),
    "exponents.csv": table().replace(",0.1", ",1e-01").replace(",7", ",7.00E+00"),
    "full-width.csv": table().replace(",7", ",\uff17"),
    "joined.csv": "\ufeff" + table(rows=CLEAN[:1]) + "\ufeff" + table(rows=CLEAN[1:]),
    "padded.csv": table(header=("answer", "question"), rows=[r[::-1] for r in CLEAN])
    .replace("r,", "r, ")
    .replace("7,", "7, ")
    .replace("0.1,", "0.1, "),
    "printed-messages.csv": table(rows=[(str(user(q)), a) for q, a in CLEAN]),
    "json-messages.csv": table(rows=[(json.dumps(user(q)), a) for q, a in CLEAN]),
    "chinese-excel.csv": table(header=("问题", "答案")).encode("gbk"),
    "plain.tsv": table("\t"),
    "unicode-text.txt": table("\t").encode("utf-16"),
    "table.tsv.gz": gzip.compress(table("\t").encode(), mtime=0),
    "lines.jsonl.gz": gzip.compress(LINES.encode("utf-8-sig"), mtime=0),
    "gbk.jsonl": LINES.encode("gbk"),
    "capitals.ndjson": LINES.replace("question", "Question ").replace('"7"', "7") + '{"answer": ""}',
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "long-array.json": "[" + " " * 65_510 + LINES.replace("\n", ",\n") + "]",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": q}], "answer": a} for q, a in CLEAN]
    ),
    "file.arrow": arrow("file"),
    "stream.arrow": arrow("stream"),
    "verl.parquet": arrow("parquet", VERL),
    "misnamed.gzip": arrow("parquet"),
}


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
    monkeypatch.setattr(store, "IN_MEMORY_BYTES", 100)
    train = load(tmp_path, LINES).train
    assert [prompt.row for prompt in train] == ROWS
    assert [prompt.label for prompt in (train[-1], train[0], *train[1:])] == ["007", "0.1", "7", "007"]
