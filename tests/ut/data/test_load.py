import json
import re
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.data.load import load_examples
from mindspeed_rl_port.data.order import batch_indices
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rewards.verifiers import BUILT_IN
from simulator.tiny_tokenizer import save_tiny_tokenizer

REPLY = "<|im_start|>assistant\n"
ROWS = [{"question": "1+1?", "answer": "2"}, {"question": "6*7?", "answer": "42"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
# Like Qwen3's: only the last reply has a think block, which is added if missing.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% elif '</think>' in m.content %}{{ m.content }}"
    "{% else %}<think></think>{{ m.content }}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def turn(role, content):
    return f"<|im_start|>{role}\n{content}<|im_end|>\n"


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


@pytest.fixture
def tokenizer(tmp_path):
    return save_tiny_tokenizer(tmp_path / "tokenizer")


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(data, algorithm="grpo", rl=None, **settings):
        if isinstance(data, list):
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data))
            data = tmp_path / "rows.jsonl"
        run = {"load": "model", "data_path": str(data), **settings}
        rl = {"n_samples_per_prompt": 2, **(rl or {})} if algorithm == "grpo" else {}
        return load_examples(
            config_from_dict({"megatron_training": run, "rl_config": rl}, algorithm), tokenizer
        )

    return load


def summary(splits):
    return [(prompt.text, prompt.label) for prompt in splits.train]


CLEAN = [(turn("user", "1+1?") + REPLY, "2"), (turn("user", "6*7?") + REPLY, "42")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", ("\n" + LINES + " \n{}\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.json", LINES.encode()),
        ("a.json", json.dumps(ROWS, indent=1).encode("utf-8-sig")),
        ("a.jsonl", LINES.replace('"42"', "42.0").replace('"2"', "[2]").encode()),
    ],
)
def test_untidy_json_reads_as_the_clean_file(load, tokenizer, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    splits = load(tmp_path / name)
    assert summary(splits) == CLEAN
    assert splits.train[0].ids.dtype == np.int32
    assert splits.train[0].ids.tolist() == tokenizer(CLEAN[0][0]).input_ids
    assert (splits.valid, splits.notices) == ([], [])


def test_a_folder_of_parquet_and_json_is_read_in_order_of_name(load, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "README.md").write_text("About")
    (folder / "a.jsonl").write_text(LINES)
    table = {"prompt": [chat("x")], "labels": pyarrow.array([0.1], pyarrow.float32()), "level": [3]}
    pyarrow.parquet.write_table(pyarrow.table(table), folder / "b.parquet")
    splits = load(folder)
    assert summary(splits) == [*CLEAN, (turn("user", "x") + REPLY, "0.1")]
    assert splits.train[2].row["level"] == 3
    (folder / "c.xls").write_text("question,answer")
    with pytest.raises(UserError, match=r"c\.xls is not in a supported format"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"question": "x"', r"a\.jsonl, line 4, column 17: broken JSON"),
        ("a.json", '\n[\n{"question": }]', r"a\.json, line 3, column 14"),
        ("a.jsonl", LINES + '{"question": "caf\xe9"}', "line 3: the text is not UTF-8"),
        ("a.jsonl", '{"question": "x"}', "line 1: found no label"),
        ("a.jsonl", '{"question": "x", "answer": NaN}', "line 1: found no label"),
        ("a.jsonl", '{"question": "x", "answer": " "}', "label 'answer' is empty"),
        ("a.jsonl", '{"question": "x", "answer": [1, [2, 3]]}', "must hold text or a number"),
        ("a.jsonl", '{"question": "x", "answer": 1, "answer": 2}', "'answer' has two values"),
        ("a.jsonl", '{"text": "x", "answer": 1}', r"found no prompt.*'text'.*map_keys\.prompt"),
        ("a.jsonl", '{"question": " ", "answer": 1}', "'question' is empty"),
        ("a.jsonl", '{"question": "\\ud83d", "answer": 1}', "half a character"),
        ("a.jsonl", '{"prompt": [{"from": "me"}], "answer": 1}', "message 1 of 'prompt' needs a role"),
        ("a.json", "[1]", "row 1: expected an object"),
        ("a.json", "[" * 5000, "cannot read this JSON"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.parquet", "PAR1", "not a whole parquet file"),
    ],
    ids=lambda value: value[:25],
)
def test_a_broken_file_gives_place_and_cause(load, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode("latin-1"))
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


def test_columns_are_recognised_or_mapped(load):
    alpaca = {"instruction": "Add", "input": "1, 2", "output": 3, "system": "S", "history": [["q", "a"]]}
    earlier = turn("system", "S") + turn("user", "q") + turn("assistant", "a")
    assert summary(load([alpaca])) == [(earlier + turn("user", "Add\n1, 2") + REPLY, "3")]
    row, mapped = {"input": "1, 2", "question": "x", "sum": 3}, {"prompt": "input", "response": "sum"}
    assert summary(load([row], map_keys=mapped, prompt_type="empty")) == [("1, 2", "3")]
    assert load([alpaca], map_keys={"query": "", "system": "", "history": ""}).train[0].messages == chat(
        "Add"
    )
    with pytest.raises(UserError, match=r"no column 'sytem', which map_keys\.system names"):
        load([alpaca], map_keys={"system": "sytem"})
    with pytest.raises(UserError, match="no column 'level'"):
        load([alpaca], dataset_additional_keys=["labels", "level"])


def test_labels_are_optional_for_a_users_own_verifier(load):
    rows = [{"prompt": "x"}, {"prompt": "y", "labels": {"tests": [1]}}]
    splits = load(rows, rl={"verifier_function": ["mine.py:reward"]})
    assert [prompt.label for prompt in splits.train] == ["", '{"tests": [1]}']


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"format", "strict_format", "step"}))
def test_any_of_a_list_of_answers_is_right(load, name):
    def is_right(answer, prompt):
        response = f"<think>So.</think><answer>\\boxed{{{answer}}}</answer>"
        return (
            BUILT_IN[name](f"Answer: {answer}" if name == "acc_for_dapo" else response, prompt.label, {}) == 1
        )

    splits = load([{"question": "q", "answer": label} for label in ([2, 3, None, ""], "[2, 3]", [3, "3"])])
    several, interval, repeated = splits.train
    assert [is_right(answer, several) for answer in (2, 3, 4)] == [True, True, False]
    assert [is_right(answer, interval) for answer in (2, 3, "[2, 3]")] == [False, False, True]
    assert repeated.label == "3" and "Some labels are lists" in splits.notices[0]


def test_evaluation_needs_no_training_data(load, tmp_path):
    (tmp_path / "test.jsonl").write_text(LINES)
    splits = load("", valid_data_path=str(tmp_path / "test.jsonl"), split="9,1")
    assert (len(splits.train), [(p.text, p.label) for p in splits.valid], splits.notices) == (0, CLEAN, [])


def test_a_final_assistant_message_is_a_prefilled_reply(load):
    splits = load([{"messages": chat("q", "So: "), "answer": 1}])
    assert splits.train[0].text == turn("user", "q") + REPLY + "So: "


def test_a_missing_chat_template_names_the_fix(load, tokenizer):
    tokenizer.chat_template = None
    with pytest.raises(UserError, match="prompt_type=empty"):
        load(ROWS)


def test_prompts_are_measured_on_their_final_ids(load):
    rows = [{"question": "x" * length, "answer": 1} for length in (1, 2, 3)]  # The template adds 19 tokens.
    splits = load(rows, rl={"max_prompt_length": 21})
    assert [len(prompt.ids) for prompt in splits.train] == [20]
    assert "dropped 2 of 3 training rows" in splits.notices[0]
    with pytest.raises(UserError, match=r"no training row is left.*max_prompt_length"):
        load(rows, rl={"max_prompt_length": 20})
    splits = load(rows, prompt_type="empty", seq_length=2)
    assert [(prompt.text, len(prompt.ids)) for prompt in splits.train] == [("x", 1), ("xx", 2), ("xx", 2)]
    assert "cut 1 of 3" in splits.notices[0]


def test_split_and_the_validation_cap(load):
    rows = [{"question": "q", "answer": i} for i in range(10)]
    splits = load(rows, split="5,4,1")
    assert ["".join(p.label for p in part) for part in (splits.train, splits.valid)] == ["01234", "5678"]
    assert "1 of 10 rows unused" in splits.notices[0]
    assert len(load(rows, split="5,5,0", eval_iters=2, global_batch_size=2).valid) == 4
    assert load(rows, split="5,5,0", eval_iters=0).valid == []


def test_the_quick_start_task_is_balanced_and_held_out(load):
    splits = load("builtin:larger_number:train", valid_data_path="builtin:larger_number:test")
    form = re.escape(turn("user", "Which number is larger, A or B?") + REPLY + "The answer is")
    pattern = re.compile(form.replace("A", r"([1-9]\d)").replace("B", r"([1-9]\d)"))
    train, test = (
        [pattern.fullmatch(p.text).groups() for p in part] for part in (splits.train, splits.valid)
    )
    assert [prompt.label for prompt in (*splits.train, *splits.valid)] == [max(pair) for pair in train + test]
    assert (len(test), sum(a > b for a, b in test), len(set(map(frozenset, test)))) == (200, 100, 200)
    assert len(set(train)) == 90 * 89 - 400
    assert not set(map(frozenset, train)) & set(map(frozenset, test))


@pytest.mark.parametrize("algorithm", ["grpo", "sft", "dpo"])
def test_built_in_validation_ignores_the_settings_of_the_users_file(load, algorithm):
    rows = [{"q": "x", "answer": "1", "chosen": "1", "rejected": "2"}]
    splits = load(rows, algorithm, valid_data_path="builtin:larger_number:test", map_keys={"prompt": "q"})
    assert (len(splits.train), len(splits.valid)) == (1, 200)
    assert "Evaluation uses builtin" in splits.notices[0]


def shown(tokenizer, example):
    """The prompt, and the response with a dot for each token that carries no loss."""
    pieces = [
        tokenizer.decode([i]) if on else "." for i, on in zip(example.response, example.scored, strict=True)
    ]
    return tokenizer.decode(example.prompt), "".join(pieces)


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "answer": "a"},
        {"messages": chat("q", "a", "unanswered"), "prompt": "q"},
        {"prompt": chat("q"), "completion": chat("q", "a")[1:]},
    ],
)
def test_single_turn_demonstration(load, tokenizer, row):
    assert shown(tokenizer, load([row], "sft").train[0]) == (turn("user", "q") + REPLY, "a<|im_end|>")


BETWEEN = "." * 21  # From the newline after a reply to the next reply, around a one-letter question.


@pytest.mark.parametrize(
    ("template", "replies", "response"),
    [
        (None, ["a", "a"], f"a<|im_end|>{BETWEEN}a<|im_end|>"),
        (None, ["", "assistant"], f"<|im_end|>{BETWEEN}assistant<|im_end|>"),
        (
            THINKING,
            ["<think>x</think>a", "<think>y</think>b"],
            f"a<|im_end|>{BETWEEN}<think>y</think>b<|im_end|>",
        ),
        (THINKING, ["a", "b"], f"a<|im_end|>{BETWEEN}<think></think>b<|im_end|>"),
    ],
)
def test_only_assistant_turns_are_scored(load, tokenizer, template, replies, response):
    tokenizer.chat_template = template or tokenizer.chat_template
    messages = chat("q", replies[0], "a", replies[1])
    example = load([{"messages": messages}], "sft").train[0]
    assert shown(tokenizer, example) == (turn("user", "q") + REPLY, response)
    whole = tokenizer.apply_chat_template(messages, tokenize=False)
    assert tokenizer.decode([*example.prompt, *example.response]) + "\n" == whole


def test_turns_without_an_end_token_in_the_template(load, tokenizer):
    rows = [{"messages": chat("q", "a", "r", "b")}]
    example = load(rows, "sft", prompt_type="empty").train[0]
    assert shown(tokenizer, example) == ("q", "a<|im_end|>.b<|im_end|>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }}: {{ m.content }};{% endfor %}"
    tokenizer.chat_template += "{% if add_generation_prompt %}a: {% endif %}"
    assert shown(tokenizer, load(rows, "sft").train[0]) == ("u: q;a: ", "a.........b<|im_end|>")


def test_long_demonstrations_end_on_a_scored_token(load, tokenizer):
    rows = [{"messages": chat("q", "a", "r", "b")}, {"messages": chat("q" * 11, "a")}]
    splits = load(rows, "sft", seq_length=30)
    assert [shown(tokenizer, example)[1] for example in splits.train] == ["a<|im_end|>"]
    assert ["dropped 1 of 2" in splits.notices[0], "cut 1 of 2" in splits.notices[1]] == [True, True]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "chosen": "yes", "rejected": "no"},
        {"prompt": chat("q"), "chosen": chat("q", "yes")[1:], "rejected": chat("q", "no")[1]},
        {"prompt": "q", "chosen": chat("q", "yes"), "rejected": chat("q", "no")},
        {"chosen": chat("q", "yes"), "rejected": chat("q", "no")},
    ],
)
def test_pairs_in_every_layout(load, tokenizer, row):
    pair = load([{**row, "system": "S"}], "dpo").train[0]
    texts = [tokenizer.decode(ids) for ids in (pair.prompt, pair.chosen, pair.rejected)]
    assert texts == [turn("system", "S") + turn("user", "q") + REPLY, "yes<|im_end|>", "no<|im_end|>"]


def test_pairs_share_their_prompt_and_fit_the_limit(load, tokenizer):
    with pytest.raises(UserError, match="line 1: chosen and rejected differ before"):
        load([{"chosen": chat("q", "a"), "rejected": chat("r", "b")}], "dpo")
    pair = load([{"prompt": "q", "chosen": "abcde", "rejected": "f"}], "dpo", seq_length=23).train[0]
    assert [tokenizer.decode(pair.chosen), tokenizer.decode(pair.rejected)] == ["abc", "f<|im_end|>"]


def test_each_epoch_has_its_own_order_whatever_the_batches():
    stream = batch_indices(10, 0, 30, 7, True)
    epochs = [stream[start : start + 10] for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert [i for start in range(0, 30, 6) for i in batch_indices(10, start, 6, 7, True)] == stream
    assert batch_indices(10, 0, 30, 8, True) != stream
    assert batch_indices(3, 2, 5, 7, False) == [2, 0, 1, 2, 0]


def test_data_and_rewards_import_no_slow_library():
    code = "import sys, mindspeed_rl_port.data.load, mindspeed_rl_port.rewards.grader\n"
    code += "print(not {'torch', 'pandas', 'datasets', 'openpyxl'}.isdisjoint(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
