"""Seeded random input: the readers and the config loader give a result or a UserError, and nothing else.

MSRL_FUZZ=50 tries fifty times as many cases.
"""

import json
import os
import random
from collections import Counter

import pytest
import yaml

from mindspeed_rl_port.config.files import read_mapping
from mindspeed_rl_port.config.load import config_from_dict, load_config
from mindspeed_rl_port.config.mindspeed.keys import KNOWN
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.data import indexed
from mindspeed_rl_port.data.columns import LABEL_COLUMNS, USUAL_COLUMNS
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.errors import UserError
from simulator.tiny_tokenizer import save_tiny_tokenizer
from tests.support.data_files import UNTIDY, arrow, read, save, table
from tests.support.yaml_files import CLEAN
from tests.support.yaml_files import UNTIDY as UNTIDY_YAML

SCALE = int(os.environ.get("MSRL_FUZZ", "1"))
SCALARS = [
    None,
    True,
    0,
    1,
    2,
    -1,
    0.5,
    1e308,
    10**30,
    float("nan"),
    "",
    " ",
    "a",
    "1,2",
    "答",
    "\0",
    "${x}",
    "???",
]
ROLES = ["user", "assistant", "system", "tool", "Human"]
COLUMNS = sorted({name.split(".")[0] for names in (*USUAL_COLUMNS.values(), LABEL_COLUMNS) for name in names})
PIECES = [*"\n\r\t ,;:\"'[]{}&*!|>-#\\\0", "${", "!!int ", "!!bool ", "\ufeff", "---\n", "<<: ", "? ", "null"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tiny_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def outcomes(cases, attempt):
    """Both outcomes must be common, or the cases test little."""
    tally = Counter()
    for seed in range(cases * SCALE):
        try:
            attempt(random.Random(seed))
            tally["result"] += 1
        except UserError as error:
            assert len(str(error)) > 15
            tally["error"] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(tally["result"], tally["error"]) > tally.total() / 20, tally


def damaged(draw, content):
    content = bytearray(content.encode() if isinstance(content, str) else content)
    for _ in range(draw.randint(1, 2)):
        at = draw.randrange(len(content) + 1)
        piece = draw.choice([draw.randbytes(1), draw.choice(PIECES).encode(), b"", content[at // 2 :][:20]])
        content[at : at + draw.choice([0, 1, len(piece), len(piece), 10**6])] = piece
    return bytes(content)


def value(draw, depth=0):
    kind, size = draw.randrange(6 if depth < 2 else 3), draw.randrange(4)
    if kind == 3:
        return [value(draw, depth + 1) for _ in range(size)]
    if kind == 4:
        keys = ["role", "content", "from", "text", "ground_truth", "tool_calls", "slots", "model", "prompt"]
        return {draw.choice(keys): value(draw, depth + 1) for _ in range(size)}
    if kind == 5:
        return [
            {"role": draw.choice(ROLES), "content": draw.choice(["", "a", "<think>"])} for _ in range(size)
        ]
    return draw.choice(SCALARS)


def load(tokenizer, path, algorithm="grpo", **settings):
    run = {"load": "model", "data_path": str(path), **settings}
    for example in load_examples(config_from_dict({"megatron_training": run}, algorithm), tokenizer).train:
        parts = [part for part in vars(example).values() if hasattr(part, "dtype")]
        assert all(map(len, parts))
        if algorithm == "sft":
            assert len(example.scored) == len(example.response) and example.scored[[0, -1]].all()


def test_any_text_survives_any_format(tmp_path):
    for seed in range(150 * SCALE):
        draw = random.Random(seed)
        letters = [*"ab ,;\t|\"'\n\\{}#é答\u2028", "question"]
        rows = [("q" + "".join(draw.choices(letters, k=9)), str(draw.randrange(99))) for _ in range(4)]
        objects = [{"question": question, "answer": int(answer)} for question, answer in rows]
        name, text = draw.choice(
            [
                ("a.csv", draw.choice(["", "My data\n\n"]) + table(draw.choice(",;\t|"), rows=rows)),
                ("a.json", json.dumps(objects, ensure_ascii=False, indent=draw.choice([None, 1]))),
                ("a.jsonl", "\n\n".join(json.dumps(row, ensure_ascii=False) for row in objects)),
            ]
        )
        content = text.replace("\n", draw.choice(["\n", "\r\n"])).encode(
            draw.choice(["utf-8", "utf-8-sig", "utf-16"])
        )
        assert read(save(tmp_path / name, content)) == rows, seed
        assert read(save(tmp_path / "a.parquet", arrow(draw.choice(["parquet", "file"]), objects))) == rows


def test_damaged_data_files(tmp_path):
    def attempt(draw):
        name = draw.choice(sorted(UNTIDY))
        read(save(tmp_path / name, damaged(draw, UNTIDY[name])))

    outcomes(1500, attempt)


def test_damaged_preprocessed_files(tmp_path, tokenizer):
    def attempt(draw):
        rows = [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}] * 2
        indexed.write_rows(tmp_path / "a", ["input_ids", "labels"], rows)
        file = draw.choice(sorted(tmp_path.iterdir()))
        file.write_bytes(damaged(draw, file.read_bytes()))
        load(tokenizer, tmp_path / "a", "sft")

    outcomes(200, attempt)


def test_odd_rows_and_templates(tmp_path, tokenizer):
    def attempt(draw):
        row = {"question": "q", "answer": "a", "chosen": "y", "rejected": "n"}
        row |= {column: value(draw) for column in draw.sample(COLUMNS, 2)}
        key = draw.choice(
            ["format_user", "format_prefix", "format_assistant", "default_system", "stop_words"]
        )
        templates = save(tmp_path / "t.json", json.dumps([{"name": "mine", key: value(draw)}]))
        prompt_type = draw.choice([None, "empty", "qwen", "qwen3", "mine"])
        path, algorithm = save(tmp_path / "a.jsonl", json.dumps(row)), draw.choice(["grpo", "sft", "dpo"])
        load(tokenizer, path, algorithm, prompt_type=prompt_type, prompt_type_path=str(templates))

    outcomes(1000, attempt)


def test_damaged_yaml(tmp_path):
    texts = [*UNTIDY_YAML.values()]
    outcomes(1000, lambda draw: read_mapping(save(tmp_path / "a.yaml", damaged(draw, draw.choice(texts)))))


def test_damaged_config_files(tmp_path):
    def attempt(draw):
        text = (
            "defaults:\n  - model: [qwen3_8b]\n"
            + CLEAN
            + "actor_config:\n  min_lr: ${..megatron_training.lr}"
        )
        odd_defaults = yaml.safe_dump({"defaults": value(draw)})
        save(tmp_path / "a.yaml", damaged(draw, text) if draw.random() < 0.8 else odd_defaults)
        load_config("a", tmp_path).to_yaml()

    outcomes(60, attempt)


def test_odd_config_values():
    def attempt(draw):
        sections = {
            "megatron_training": {"load": "m", "data_path": "d"},
            "rl_config": {"n_samples_per_prompt": 2},
        }
        section = draw.choice(["megatron_training", "rl_config", "generate_config"])
        sections.setdefault(section, {})[draw.choice(sorted(KNOWN[section]))] = value(draw)
        validate(config_from_dict(sections, draw.choice(["grpo", "dapo", "ppo", "dpo", "sft"])))

    outcomes(1500, attempt)
