"""Named templates, preprocessing and .bin/.idx files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from mindspeed_rl_port.commands import preprocess
from mindspeed_rl_port.config.files import PRESETS
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.preprocess import load_job
from mindspeed_rl_port.data import indexed
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.errors import UserError
from simulator.tiny_tokenizer import save_tiny_tokenizer

REPLY, NO_THOUGHT = "<|im_start|>assistant\n", "<think>\n\n</think>\n\n"
QUESTION = "<|im_start|>user\nq<|im_end|>\n" + REPLY
SOURCES = {
    "deepscaler": ("grpo", [{"problem": "1+1?", "answer": "\\frac{4}{2} .", "solution": "add"}]),
    "math_17k": (
        "dapo",
        [{"prompt": [{"role": "user", "content": "q"}], "reward_model": {"ground_truth": 34}}],
    ),
    "orca_rlhf": (
        "dpo",
        [{"system": s, "question": "q", "chosen": "y", "rejected": "no"} for s in ("", "S")],
    ),
}


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_tiny_tokenizer("tokenizer")


def load(tokenizer, data, algorithm="grpo", **settings):
    if isinstance(data, list):
        Path("raw.json").write_text(json.dumps(data))
    run = {"load": "model", "data_path": "raw.json" if isinstance(data, list) else data, **settings}
    sections = {"megatron_training": run, "rl_config": {"max_prompt_length": 999}}
    return list(load_examples(config_from_dict(sections, algorithm), tokenizer).train)


def run(name, rows, *overrides):
    Path("raw.json").write_text(json.dumps(rows))
    places = ["input=raw.json", "tokenizer_name_or_path=tokenizer", "output_prefix=out/data"]
    assert preprocess.main([name, *places, *overrides]) == 0


def contents(examples):
    of_the_file = ("row", "messages", "place", "source")
    return [{k: np.asarray(v).tolist() for k, v in vars(e).items() if k not in of_the_file} for e in examples]


def system(text):
    return f"<|im_start|>system\n{text}<|im_end|>\n"


@pytest.mark.parametrize(
    ("settings", "prompt", "response"),
    [
        ({"prompt_type": "qwen"}, system("You are a helpful assistant.") + QUESTION, "a<|im_end|>"),
        (
            {"prompt_type": "qwen_math_r1", "prompt_type_path": "./configs/model/templates.json"},
            system("Please reason step by step, and put your final answer within \\boxed{}.") + QUESTION,
            "a<|im_end|>",
        ),
        ({"prompt_type": "qwen3"}, QUESTION + NO_THOUGHT, "a<|im_end|>\n"),
        ({"prompt_type": "qwen3", "enable_thinking": True}, QUESTION, NO_THOUGHT + "a<|im_end|>\n"),
    ],
)
def test_named_prompts(tokenizer, settings, prompt, response):
    tokenizer.eos_token = "<|endoftext|>"  # as a base model has it
    rows = [{"question": "q", "answer": "a"}]
    [asked], [shown] = (load(tokenizer, rows, algorithm, **settings) for algorithm in ("grpo", "sft"))
    assert asked.text == tokenizer.decode(asked.ids) == tokenizer.decode(shown.prompt) == prompt
    assert tokenizer.decode(shown.response) == response
    assert tokenizer.eos_token == "<|im_end|>"


def test_a_named_prompt_agrees_with_the_same_chat_template(tokenizer):
    roles = ["system", "user", "assistant", "user", "user", "assistant"]
    rows = [{"messages": [{"role": role, "content": str(i)} for i, role in enumerate(roles)], "labels": 1}]
    for algorithm in ("sft", "grpo"):
        named = load(tokenizer, rows, algorithm, prompt_type="qwen")
        assert contents(named) == contents(load(tokenizer, rows, algorithm))


def test_a_users_template_file(tokenizer):
    tokenizer.bos_token = "<|endoftext|>"
    mine = {
        "name": "mine",
        "format_prefix": {"slots": [["bos_token"]]},
        "format_user": {"slots": ["{0.__class__} {{7*7}} {{content}}:"]},
        "format_separator": {"slots": ["|"]},
        "default_system": ["Be ", "brief."],
        "efficient_eos": True,
    }
    others = [{"name": "lossy", "format_user": {"slots": ["x"]}}, {"name": "typo", "format_usr": {}}]
    others += [{"name": "qwen", "stop_words": ["<eot>"], "replace_eos": True}]
    Path("mine.json").write_text(json.dumps([mine, *others]), encoding="utf-8-sig")
    rows, file = (
        [{"history": [["p", "b"]], "question": "q", "answer": "a"}],
        {"prompt_type_path": "mine.json"},
    )
    [example] = load(tokenizer, rows, "sft", prompt_type="mine", **file)
    assert tokenizer.decode(example.prompt) == "<|endoftext|>Be brief.{0.__class__} {{7*7}} p:"
    assert tokenizer.decode(example.response[example.scored]) == "ba<|im_end|>"
    assert tokenizer.decode(example.response[~example.scored]) == "|{0.__class__} {{7*7}} q:"
    errors = {
        "lossy": "has no {{content}}",
        "typo": "format_usr",
        "other": "It has mine",
        "qwen": "no token of",
    }
    for name, message in errors.items():
        with pytest.raises(UserError, match=message):
            load(tokenizer, rows, prompt_type=name, **file)
    with pytest.raises(UserError, match="prompt_type=mine: should be one of"):
        load(tokenizer, rows, prompt_type="mine")
    with pytest.raises(UserError, match="no thinking mode"):
        load(tokenizer, rows, prompt_type="qwen_r1", enable_thinking=True)


@pytest.mark.parametrize("name", [file.stem for file in (PRESETS / "datasets").glob("*.yaml")])
def test_each_shipped_job_gives_what_the_raw_file_gives(tokenizer, name):
    algorithm, rows = SOURCES[name]
    run(name, rows)
    settings = load_job(name, None, [])[0].model_dump(include={"prompt_type", "map_keys", "enable_thinking"})
    assert contents(load(tokenizer, "out/data", algorithm)) == contents(
        load(tokenizer, rows, algorithm, **settings)
    )
    for other in {"sft", "dpo", "grpo"} - {algorithm.replace("dapo", "grpo")}:
        with pytest.raises(UserError, match=r"out/data, row 1: .*[Pp]reprocess"):
            load(tokenizer, "out/data", other)


def test_a_job_as_mindspeed_rl_users_write_it(tokenizer, capsys):
    Path("configs/datasets").mkdir(parents=True)
    Path("configs/datasets/deepscaler.yaml").write_text(
        "handler_name: Math17kAlpacaStyleInstructionHandler\ntokenizer_type: HuggingFaceTokenizer\n"
        "workers: 8\nseq_length: 4\ndataset_additional_keys: ['labels', level]\n"
        'map_keys: {"prompt":"task", "query":"", "response": "reward_model", "system":""}\n'
    )
    rows = [{"task": q, "reward_model": {"ground_truth": "7"}, "level": 2} for q in ("abc", "abcd")]
    run("deepscaler", rows, "--config-dir", "configs")
    assert "no effect here: workers.\nDropped 1 of 2 rows" in capsys.readouterr().out
    [prompt] = load(tokenizer, "out/data_packed_input_ids_document.bin", dataset_additional_keys=["level"])
    assert (prompt.text, prompt.row) == ("abc", {"labels": "7", "level": "2"})

    before = {file: file.read_bytes() for file in Path("out").iterdir()}
    for override, message in [
        ("seq_length=2", "every row has 2 tokens"),
        ("pack=true", "packing in advance"),
        ("handler_name=Other", "handler_name: Input should be"),
        ("prompt_typ=qwen", "Did you mean prompt_type"),
    ]:
        with pytest.raises(UserError, match=message):
            run("configs/datasets/deepscaler.yaml", rows, override)
    assert {file: file.read_bytes() for file in Path("out").iterdir()} == before


def test_multi_turn_demonstrations_keep_their_mask(tokenizer):
    rows = [{"history": [["p", "b"]], "instruction": "q", "output": "a"}]
    handler = "handler_name=AlpacaStyleInstructionHandler"
    run("deepscaler", rows, handler, "prompt_type=null", "map_keys={history: history}")
    assert contents(load(tokenizer, "out/data", "sft")) == contents(load(tokenizer, rows, "sft"))


def write_with_megatron(prefix, rows, dtype):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for row in rows:
        builder.add_item(torch.tensor(row, dtype=torch.int64))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize("dtype", [np.int32, np.uint16, np.int64])
def test_reader_and_writer_agree_with_megatron(tmp_path, dtype):
    draw = np.random.default_rng(0)
    rows = [draw.integers(0, 60_000, size).tolist() for size in [0, *draw.integers(0, 50, 40)]]
    write_with_megatron(tmp_path / "theirs_packed_x_document", rows, dtype)
    assert [row["x"].tolist() for row in indexed.read_rows(indexed.find_fields(f"{tmp_path}/theirs"))] == rows
    indexed.write_rows(tmp_path / "ours", ["x"], [{"x": row} for row in rows])
    assert [row.tolist() for row in IndexedDataset(f"{tmp_path}/ours_packed_x_document")] == rows
    for suffix in ("bin", "idx") if dtype is np.int32 else ():
        ours, theirs = (tmp_path / f"{name}_packed_x_document.{suffix}" for name in ("ours", "theirs"))
        assert ours.read_bytes() == theirs.read_bytes()


# What the first release wrote for the rows ("ab", "1") and ("c", "23"). Every later one must read it.
HEADER = "4d4d494449445800 00 0100000000000000 04 0200000000000000 0300000000000000"
DOCUMENTS = "0000000000000000 0100000000000000 0200000000000000"
FIRST_RELEASE = {
    "input_ids_document.idx": f"{HEADER} 02000000 01000000 0000000000000000 0800000000000000 {DOCUMENTS}",
    "input_ids_document.bin": "44000000 45000000 46000000",
    "labels_document.idx": f"{HEADER} 01000000 02000000 0000000000000000 0400000000000000 {DOCUMENTS}",
    "labels_document.bin": "14000000 15000000 16000000",
}


def test_the_first_releases_files_still_load_and_damage_shows(tokenizer):
    for name, content in FIRST_RELEASE.items():
        Path(f"old_packed_{name}").write_bytes(bytes.fromhex(content))
    assert [(p.text, p.label) for p in load(tokenizer, "old")] == [("ab", "1"), ("c", "23")]
    for content, message in [
        ("00" * 8, "row 2 lies outside"),
        ("ff000000" * 3, "row 1: labels holds the id 255"),
    ]:
        Path("old_packed_labels_document.bin").write_bytes(bytes.fromhex(content))
        with pytest.raises(UserError, match=message):
            load(tokenizer, "old")
    Path("old_packed_labels_document.idx").unlink()
    with pytest.raises(UserError, match=r"Cannot read old_packed_labels_document\.idx"):
        load(tokenizer, "old")


def test_an_index_whose_documents_were_never_ended_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builder = IndexedDatasetBuilder("open_packed_input_ids_document.bin")
    for ids in ([5, 6], [7]):
        builder.add_item(torch.tensor(ids))
    builder.finalize("open_packed_input_ids_document.idx")
    rows = indexed.read_rows(indexed.find_fields("open"))
    assert [row["input_ids"].tolist() for row in rows] == [[5, 6], [7]]
