"""Three rows, in the many ways in which people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import openpyxl
import pandas
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from mindspeed_rl_port.data.column_choice import Survey, choose
from mindspeed_rl_port.data.columns import Columns
from mindspeed_rl_port.data.example_builder import build_each
from mindspeed_rl_port.data.row_source import RowSource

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


def workbook(**sheets):
    book, sink = openpyxl.Workbook(write_only=True), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(sink)
    return sink.getvalue()


def user(question):
    return [{"role": "user", "content": question}]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(source, notes=None, held_out=False):
    def question_and_label(row):
        survey = Survey({})
        survey.add(row.values)
        columns = Columns(row.values, choose(survey, "labelled prompt"))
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
    "unpacked-by-a-browser.jsonl.gz": LINES,
    "lines.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "lines.jsonl.bz2": bz2.compress(LINES.encode()),
    "table.csv.xz": lzma.compress(table().encode("utf-16")),
    "table.tsv.zst": pyarrow.compress(table("\t").encode(), "zstd", asbytes=True),
    **{
        f"pandas-{orient}.json": pandas.DataFrame(ROWS, index=[10, 2, 5]).to_json(orient=orient)
        for orient in ("columns", "index", "records", "table", "split")
    },
    **{
        f"named-{orient}.json": pandas.DataFrame(ROWS, index=list("cab")).to_json(orient=orient)
        for orient in ("columns", "index")
    },
    "lists.json": json.dumps(pandas.DataFrame(ROWS).to_dict("list")),
    "joined.arrow": arrow("stream", ROWS[:1]) + arrow("stream", ROWS[1:]),
    "joined-and-swapped.csv": table(rows=CLEAN[:1])
    + table(header=("answer", "question"), rows=[row[::-1] for row in CLEAN[1:]]),
    "messages-as-text.jsonl": json.dumps([{"prompt": json.dumps(user(q)), "answer": a} for q, a in CLEAN]),
    "verl-as-text.parquet": arrow("parquet", [{k: json.dumps(v) for k, v in row.items()} for row in VERL]),
    "book.xlsx": workbook(
        Sums=[["Question"], [], [None, "Question", "Answer"], *([1, *row] for row in CLEAN)]
    ),
}
