"""A file's columns are chosen once, and start-up says what it used and what it passed over."""

import json

import pytest

from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.errors import UserError
from tests.support.loading import OWN_REWARD, load, said, tokenizer, write

FORMATS = ["a.jsonl", "a.csv", "a.parquet"]
USER, ASSISTANT = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rendered(*contents, system=None):
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(contents)]
    messages = [{"role": "system", "content": system}] * bool(system) + messages
    return tokenizer().apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def prompts(splits):
    return [tokenizer().decode(e.ids if hasattr(e, "ids") else e.prompt) for e in splits.train]


def labels(splits):
    return [prompt.label for prompt in splits.train]


def replies(splits):
    return [tokenizer().decode(e.response, skip_special_tokens=True) for e in splits.train]


@pytest.mark.parametrize("rl", [None, OWN_REWARD])
@pytest.mark.parametrize("reply", ["response", "output", "completion"])
@pytest.mark.parametrize(
    "answer", ["ground_truth", "Ground Truth", "label", "gold", "solution", "final_answer"]
)
def test_an_old_models_reply_is_not_the_label(answer, reply, rl):
    splits = load(write("a.jsonl", [{"question": "2+2?", reply: "I think 5", answer: "4"}]), rl=rl)
    assert labels(splits) == ["4"]
    assert f"label = '{answer}'" in said(splits) and f"passed over: '{reply}'" in said(splits)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("gap_first", [False, True])
@pytest.mark.parametrize("other", ["response", "ground_truth"])
def test_a_gap_is_not_filled_from_another_column(name, gap_first, other):
    rows = [{"question": "2+2?", "answer": "4", other: "old 5"}, {"question": "3+3?", other: "old 7"}]
    rows = rows[::-1] if gap_first else rows
    splits = load(write(name, rows))
    assert labels(splits) == ["4"] and "dropped 1 of 2 rows with an empty" in said(splits)
    splits = load(name, rl=OWN_REWARD)
    if other == "response":
        assert labels(splits) == ["4"] and "dropped 1 of 2 rows: the label 'answer' is empty" in said(splits)
        splits = load(name, rl=OWN_REWARD, map_keys={"response": "answer"})
    assert sorted(labels(splits)) == ["", "4"] and "1 of 2 rows have no label in 'answer'" in said(splits)


@pytest.mark.parametrize("gap", [None, "", " ", []])
@pytest.mark.parametrize("column", ["answer", "solution", "reward_model"])
def test_a_users_reward_is_not_given_an_empty_label_in_silence(column, gap):
    cells = [{"ground_truth": label} if column == "reward_model" else label for label in ("4", gap)]
    write("a.jsonl", [{"question": "q", column: cell} for cell in cells])
    splits = load(["a.jsonl", write("b.jsonl", [{"question": "r"}])], rl=OWN_REWARD)
    [notice] = splits.notices
    assert len(splits.train) == 3 and notice.startswith(f"a.jsonl: 1 of 2 rows have no label in '{column}")


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("row", "label", "rival"),
    [
        ({"output": 4, "label": "algebra"}, "4", "label"),
        ({"output": "4.5", "solution": "Half of 9 is 4.5"}, "4.5", "solution"),
        ({"response": "4", "target": "pupils"}, "4", "target"),
        ({"response": "5", "label": "4"}, "4", "response"),
        ({"output": "Lyon", "label": "Paris"}, "Paris", "output"),
        ({"response": "It is 2", "label": 1}, "It is 2", "label"),
    ],
)
def test_a_guess_between_a_reply_and_a_vague_column_is_said(name, row, label, rival):
    splits = load(write(name, [{"question": "q", **row}]))
    assert labels(splits) == [label] and f"but may be in '{rival}'" in said(splits)
    assert not load(name, map_keys={"response": rival}).notices


def test_a_finished_conversation_is_not_taken_for_a_prompt_in_silence():
    rows = {name: [{name: [USER, ASSISTANT], "answer": "a"}] for name in ("messages", "prompt")}
    assert "end with an assistant message" in said(load(write("a.jsonl", rows["messages"])))
    assert not load(write("a.jsonl", rows["prompt"])).notices


@pytest.mark.parametrize(
    ("algorithm", "whole", "gap"),
    [
        ("grpo", {"prompt": "q", "question": "raw", "answer": 1}, {"question": "raw", "answer": 2}),
        ("grpo", {"question": "q", "answer": 1}, {"question": "r", "response": "old"}),
        ("sft", {"question": "q", "response": "a", "answer": 1}, {"question": "r", "answer": 2}),
        ("sft", {"prompt": "q", "messages": [USER, ASSISTANT]}, {"prompt": "r", "response": "b"}),
    ],
)
def test_no_row_has_columns_of_its_own(algorithm, whole, gap):
    splits = load(write("a.jsonl", [gap, whole]), algorithm)
    assert prompts(splits) == [rendered("q")] and "dropped 1 of 2 rows" in said(splits)


def test_replies_do_not_stand_in_for_answers_that_are_all_withheld():
    write("a.csv", [{"question": "q", "answer": None, "response": "old"}])
    with pytest.raises(UserError, match=r"columns tried: answer\).*map_keys\.response"):
        load("a.csv")
    with pytest.raises(UserError, match=r"the label 'answer' is empty.*map_keys\.response"):
        load("a.csv", rl=OWN_REWARD)
    assert labels(load("a.csv", map_keys={"response": "response"})) == ["old"]


@pytest.mark.parametrize("name", FORMATS)
def test_two_names_that_no_row_has_together_are_one_column(name):
    splits = load(write(name, [{"question": "q", "answer": "1"}, {"problem": "r", "ground_truth": "2"}]))
    assert (prompts(splits), labels(splits)) == ([rendered("q"), rendered("r")], ["1", "2"])
    assert "prompt = 'problem' or 'question'" in said(splits)


def test_each_file_of_a_folder_has_its_own_columns():
    write("set/a.jsonl", [{"question": "q", "answer": "1", "output": "old"}])
    write("set/b.jsonl", [{"instruction": "r", "output": "2"}])
    splits = load("set")
    assert labels(splits) == ["1", "2"]
    assert "from set/b.jsonl\n  columns: prompt = 'instruction', label = 'output'" in said(splits)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("algorithm", ["grpo", "sft", "dpo"])
def test_a_context_and_a_system_prompt_reach_the_model(name, algorithm):
    answers = {"response": "2000", "chosen": "2000", "rejected": "1999"}
    rows = [
        {"instruction": "When?", "context": "It began in 2000.", "System Prompt": "Be terse", **answers},
        {"instruction": "When?", **answers},
        {"instruction": "It was 2000. When?", "context": "It was 2000.", **answers},
    ]
    expected = [rendered("When?\nIt began in 2000.", system="Be terse"), rendered("When?")]
    assert prompts(load(write(name, rows), algorithm)) == [*expected, rendered("It was 2000. When?")]
    splits = load(name, algorithm, map_keys={"query": None, "system": None})
    assert prompts(splits)[0] == rendered("When?") and "passed over: 'context', 'System Prompt'" in said(
        splits
    )


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": "q", "context": "for the judge"}, "context"),
        ({"question": "q", "context": ["one", "two"]}, "context"),
        ({"prompt": [USER], "input": "1, 2"}, "input"),
        ({"prompt": "q", "question": "raw"}, "question"),
        ({"question": "q", "choices": ["x", "y"]}, "choices"),
        ({"question": "q", "passage": "Once"}, "passage"),
        ({"question": "q", "A": "x"}, "A"),
        ({"question": "q", "system_prompt": {"id": 3}}, "system_prompt"),
    ],
)
def test_what_may_belong_in_the_prompt_is_named(row, column):
    splits = load(write("a.jsonl", [row | {"answer": 1, "id": 7, "hint": None}]))
    assert prompts(splits) == [rendered("q")]
    assert f"passed over: '{column}'." in said(splits) and "only for verifiers: 'id'" in said(splits)


@pytest.mark.parametrize("column", ["image", "images", "image_url", "video", "question_image"])
def test_rows_with_images_are_counted(column):
    rows = [
        {"question": "q", "answer": 1, column: [{"path": "a.png"}]},
        {"question": "r", "answer": 1, column: []},
    ]
    assert f"1 of 2 rows have something in '{column}'" in said(load(write("a.jsonl", rows)))


@pytest.mark.parametrize(
    ("column", "no", "yes"),
    [("has_image", False, True), ("has_image", "FALSE", "TRUE"), ("num_images", 0, 2)],
)
def test_a_flag_counts_only_the_rows_that_it_says_have_an_image(column, no, yes):
    rows = [{"question": question, "answer": 1, column: no} for question in "qr"]
    splits = load(write("a.jsonl", rows))
    assert not splits.media and "have something in" not in said(splits)
    path = write("b.jsonl", [*rows, {"question": "s", "answer": 1, column: yes}])
    for _ in ("read", "cached"):
        [found] = load(path).media
        assert found.endswith(f"1 of 3 rows have something in '{column}'")


def test_a_containers_image_is_no_picture():
    rows = [{"question": "q", "answer": 1, "docker_image": "python:3.12"}]
    assert "have something in" not in said(load(write("a.jsonl", rows)))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("as_text", [json.dumps, str, lambda value: json.dumps(value, indent=1)])
def test_messages_that_were_saved_as_text(name, as_text):
    other = ASSISTANT | {"content": "b"}
    assert prompts(load(write(name, [{"messages": as_text([USER]), "answer": "4"}]))) == [rendered("q")]
    for row in (
        {"messages": [USER, ASSISTANT]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"prompt": [USER], "completion": [ASSISTANT]},
    ):
        splits = load(write(name, [{key: as_text(value) for key, value in row.items()}]), "sft")
        assert (prompts(splits), replies(splits)) == ([rendered("q")], ["a"])
    row = {"chosen": as_text([USER, ASSISTANT]), "rejected": as_text([USER, other])}
    [pair] = load(write(name, [row]), "dpo").train
    assert tokenizer().decode([*pair.prompt, *pair.rejected]) == rendered("q") + "b<|im_end|>"
    for history in ([["q", "a"]], [USER, ASSISTANT]):
        row = {"question": "r", "history": as_text(history), "answer": "1"}
        assert prompts(load(write(name, [row]))) == [rendered("q", "a", "r")]


def test_each_message_may_be_a_text_and_the_row_stays_as_it_was():
    row = {"prompt": [json.dumps(USER)], "answer": 4}
    [prompt] = load(write("a.jsonl", [row])).train
    assert (prompt.text, prompt.row) == (rendered("q"), row)


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_saved_messages_that_are_cut_short_are_refused(column):
    rows = [{column: text, "answer": 1} for text in (json.dumps([USER]), json.dumps([USER])[:-3])]
    with pytest.raises(UserError, match=f"line 2: the column '{column}' holds messages as text"):
        load(write("a.jsonl", rows))


@pytest.mark.parametrize(
    ("reply", "is_named"),
    [(json.dumps([USER, ASSISTANT]), True), ('{"role": "admin"}', True), ('{"name": "add"}', False)],
)
def test_json_that_is_meant_as_text_stays_text(reply, is_named):
    splits = load(write("a.jsonl", [{"question": "q", "response": reply}]), "sft")
    assert replies(splits) == [reply] and ("are read as text" in said(splits)) == is_named


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("column", ["label", "kto_tag"])
def test_replies_that_are_labelled_false_are_not_learned(name, column):
    write(name, [{"prompt": "q", "completion": text, column: text == "a"} for text in "bacdefgh"])
    splits = load(name, "sft")
    assert replies(splits) == ["a"] and f"dropped 7 of 8 rows: '{column}' is false" in said(splits)
    assert labels(load(name)) == ["a"]
    assert len(load(name, "sft", map_keys={"keep": None}).train) == len(load(name, rl=OWN_REWARD).train) == 8


def test_a_label_that_may_be_a_class_is_named_and_drops_nothing():
    write("a.jsonl", [{"prompt": "q", "response": text, "label": int(text == "a")} for text in "ab"])
    splits = load("a.jsonl", "sft")
    assert replies(splits) == ["a", "b"] and "passed over: 'label'" in said(splits)
    assert replies(load("a.jsonl", "sft", map_keys={"keep": "label"})) == ["a"]
    assert labels(load("a.jsonl")) == ["a", "b"]
    assert labels(load(write("a.jsonl", [{"question": "q", "label": False}]))) == ["false"]
    with pytest.raises(UserError, match="dropped 1 of 1 rows: 'label' is false"):
        load(write("a.jsonl", [{"prompt": "q", "completion": "a", "label": False}]), "sft")


def test_verls_rows_keep_every_column_and_type():
    row = {
        "data_source": "openai/gsm8k",
        "prompt": [USER],
        "reward_model": {"style": "rule", "ground_truth": "72"},
        "extra_info": {"index": 3, "weight": 0.5, "is_hard": True, "tags": ["x"], "answer": "so 72"},
    }
    splits = load(write("a.parquet", [row]))
    [prompt] = splits.train
    assert (prompt.label, prompt.source, prompt.place) == ("72", "openai/gsm8k", "a.parquet, row 1")
    assert json.dumps(prompt.row) == json.dumps(row) and "passed over" not in said(splits)


@pytest.mark.parametrize(
    ("row", "label"),
    [
        ({"solution": "$4$"}, "$4$"),
        ({"solution": "So it is 4.", "answer": "4"}, "4"),
        ({"completion": "4"}, "4"),
        ({"completion": "It is 1", "label": 1}, "1"),
        ({"completion": [ASSISTANT]}, "a"),
        ({"answers": {"text": ["4", "4"], "answer_start": [0, 9]}}, "4"),
    ],
)
def test_the_usual_labels_of_other_trainers(row, label):
    assert labels(load(write("a.jsonl", [{"prompt": [USER], **row}]))) == [label]


def test_a_run_of_the_first_release_keeps_what_it_read_correctly():
    old = Reading(every_row=True)
    rows = [{"prompt": "q", "question": "x", "solution": "4", "context": "c"}, {"question": "r", "gold": "5"}]
    splits = load(write("a.jsonl", rows), rl=OWN_REWARD, reading=old)
    assert (prompts(splits), labels(splits)) == ([rendered("q"), rendered("r")], ["", ""])
    write("a.jsonl", [{"prompt": "q", "completion": "a", "label": False, "chosen": "a", "rejected": "a"}])
    assert len(load("a.jsonl", "dpo", reading=old).train) == 1
    assert "passed over: 'label'" in said(load("a.jsonl", "sft", reading=old))
    write(
        "a.jsonl", [{"question": "q", "answer": "4", "response": "old"}, {"question": "r", "response": "old"}]
    )
    assert labels(load("a.jsonl", reading=old)) == ["4"]
    with pytest.raises(UserError, match=r"(?s)not whole JSON.*An earlier release.*allow_changes"):
        load(write("a.jsonl", [{"messages": '[{"role": "user"', "answer": 1}]), reading=old)


@pytest.mark.parametrize(
    ("is_old_run", "shown"), [(False, "tools = 'tools'"), (True, "passed over: 'tools'")]
)
def test_tools_are_shown_as_they_are_read(is_old_run, shown):
    write("a.jsonl", [{"question": "q", "answer": 1, "tools": [{"name": "add", "parameters": {}}]}])
    assert shown in said(load("a.jsonl", reading=Reading(every_row=is_old_run)))


def test_a_pair_that_has_nothing_to_prefer_is_dropped_and_counted():
    start = "Start from the first number and count on, one step at a time, until done. "
    rows = [
        {"question": "3+4?", "chosen": start + "7", "rejected": start + "8"},
        {"question": "2+3?", "chosen": "5", "rejected": "6"},
        {"question": "1+1?", "chosen": "2", "rejected": "2"},
    ]
    splits = load(write("a.jsonl", rows), "dpo", seq_length=64, valid_data_path=write("b.jsonl", rows))
    assert prompts(splits) == [rendered("2+3?")] and len(splits.valid) == 1
    for use in ("training", "validation"):
        for why in ("the same once cut to 64 tokens (seq_length).", "the same."):
            assert f"dropped 1 of 3 {use} rows: chosen and rejected are {why}" in said(splits)
    assert len(load("a.jsonl", "dpo", seq_length=128).train) == 2
    with pytest.raises(UserError, match=r"no training row is left.*once cut.*Raise that limit"):
        load(write("a.jsonl", rows[:1]), "dpo", seq_length=64)


@pytest.mark.parametrize(
    ("algorithm", "row", "parts"),
    [
        ("grpo", {"question": "q", "answer": 4}, [("label", "4")]),
        (
            "dpo",
            {"question": "q", "chosen": "a", "rejected": "b"},
            [("chosen", "a<|im_end|>"), ("rejected", "b<|im_end|>")],
        ),
        (
            "sft",
            {"messages": [USER, ASSISTANT] * 2},
            [("learned", "a<|im_end|>"), ("not learned", "\n" + rendered("q")), ("learned", "a<|im_end|>")],
        ),
    ],
)
def test_one_row_is_shown_as_the_model_sees_it(algorithm, row, parts):
    summary = load(write("a.jsonl", [row]), algorithm).summary
    assert summary[0] == "Data: a.jsonl, 1 row"
    lines = summary[summary.index("The first training row, as the model sees it:") + 1 :]
    shown = [(name.strip(), json.loads(text)) for name, text in (line.split(":", 1) for line in lines)]
    assert shown == [("prompt", rendered("q")), *parts]


def test_a_long_row_shows_its_two_ends():
    line = load(write("a.jsonl", [{"question": "x" * 1500 + "?", "answer": "a"}]), "sft").summary[-2]
    assert len(line) < 700 and "<|im_start|>user" in line and "x?<|im_end|>" in line
