"""Tools, marks, roles and options in a row, and tokenizers of every kind."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from transformers import ByT5Tokenizer

from mindspeed_rl_port.commands import preprocess
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.errors import UserError
from simulator.tiny_tokenizer import CHATML
from tests.support.chat_models import (
    BOS,
    EOS,
    Talk,
    call,
    learned_texts,
    load_rows,
    real_template,
    schema,
    sentencepiece_like,
    tokenizer_for,
)

QWEN = real_template("qwen2_5")
TIDE, WIND = schema("tide", port="string"), schema("wind", height="integer")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **others):
    return {"role": "assistant", "content": content, **others}


def sailing(called, result=None):
    return [user("When?"), called, result or {"role": "tool", "content": "14:10"}, assistant("At 14:10.")]


CALL = call("tide", port="Zürich")
SAILING = sailing(assistant("", tool_calls=[CALL]))


def whole(tokenizer, example):
    return tokenizer.decode([*example.prompt, *example.response])


def official(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, **options).removesuffix("\n")


def said(splits, start, words):
    return any(notice.startswith(start) and words in notice for notice in splits.notices)


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": [TIDE]},
        {"tools": json.dumps([TIDE])},
        {"Tools": str([TIDE])},
        {"tools": [json.dumps(TIDE)]},
        {"functions": [TIDE], "tools": ""},
        {"chat_template_kwargs": json.dumps({"tools": [TIDE]})},
    ],
)
def test_a_rows_schemas_are_in_the_prompt(tmp_path, columns):
    tokenizer = tokenizer_for(QWEN)
    splits = load_rows(tmp_path, tokenizer, [{"messages": SAILING, **columns}], "sft")
    assert (whole(tokenizer, splits.train[0]), splits.notices) == (
        official(tokenizer, SAILING, tools=[TIDE]),
        [],
    )
    [prompt] = load_rows(tmp_path, tokenizer, [{"prompt": "When?", **columns}], "grpo").train
    assert prompt.text == official(tokenizer, SAILING[:1], tools=[TIDE], add_generation_prompt=True) + "\n"


AS_TEXT = {"name": "tide", "arguments": '{"port":"Z\\u00fcrich"}'}
FORMS = {
    "arguments as text": sailing(assistant(None, tool_calls=[{"id": "c1", "function": AS_TEXT}])),
    "calls as text": sailing(assistant("", tool_calls=json.dumps([CALL]))),
    "no wrapper": sailing(assistant("", tool_calls=[CALL["function"]])),
    "OpenAI's old form": sailing(
        assistant(None, function_call=AS_TEXT), {"role": "function", "name": "tide", "content": "14:10"}
    ),
    "ShareGPT": [
        {"from": "human", "value": "When?"},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        {"from": "observation", "value": "14:10"},
        {"from": "gpt", "value": "At 14:10."},
    ],
    "parts": [
        user([{"type": "text", "value": "Wh"}, {"type": "text", "text": "en?"}]),
        assistant([{"type": "tool_call", "value": json.dumps(CALL["function"])}]),
        {"role": "ipython", "content": {"type": "text", "value": "14:10"}},
        assistant("At 14:10.", tool_calls=[], reasoning_content=""),
    ],
}


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_call_reads_as_the_clean_one(tmp_path, template, form):
    tokenizer = tokenizer_for(real_template(template))
    splits = load_rows(tmp_path, tokenizer, [{"messages": FORMS[form], "tools": "[]"}], "sft")
    assert (whole(tokenizer, splits.train[0]), splits.notices) == (official(tokenizer, SAILING), [])


def test_empty_arguments_are_an_empty_object(tmp_path):
    tokenizer = tokenizer_for(real_template("qwen3"))
    rows = [{"messages": sailing(assistant("", tool_calls=[{"name": "tide", "arguments": ""}]))}]
    [example] = load_rows(tmp_path, tokenizer, rows, "sft").train
    assert whole(tokenizer, example) == official(tokenizer, sailing(assistant("", tool_calls=[call("tide")])))


@pytest.mark.parametrize(
    ("reply", "words"),
    [("LOST<think>a</think>b", "role assistant"), ("<think>a</think>LOST</think>b", "the reasoning")],
)
def test_text_that_a_template_loses_around_a_think_block_is_counted(tmp_path, reply, words):
    tokenizer = tokenizer_for(real_template("qwen3"))
    splits = load_rows(tmp_path, tokenizer, [{"prompt": "q", "answer": reply}], "sft")
    assert "LOST" not in whole(tokenizer, splits.train[0])
    assert said(splits, "In 1 row,", words) and len(splits.notices) == 1


def test_the_named_template_knows_a_result_that_is_written_as_a_question(tmp_path):
    tokenizer = tokenizer_for(real_template("qwen3"))
    called = assistant("", reasoning_content="Ask.", tool_calls=[CALL])
    rows = [{"messages": sailing(called, user("<tool_response>\n14:10\n</tool_response>"))}]
    [example] = load_rows(tmp_path, tokenizer, rows, "sft", prompt_type="qwen3", enable_thinking=True).train
    assert whole(tokenizer, example).rstrip() == official(tokenizer, rows[0]["messages"])


def test_calls_in_a_row_are_one_turn_and_other_text_stays_text(tmp_path):
    tokenizer, calls = tokenizer_for(QWEN), [CALL, call("wind", height=10)]
    apart = [{"role": "tool_call", "content": json.dumps(each["function"])} for each in calls]
    rows = [
        [user("Go."), assistant("Well."), *apart],
        [user("Go."), {"from": "function_call", "value": "{}"}],
    ]
    examples = load_rows(tmp_path, tokenizer, [{"messages": messages} for messages in rows], "sft").train
    assert [whole(tokenizer, example) for example in examples] == [
        official(tokenizer, [user("Go."), reply])
        for reply in (assistant("Well.", tool_calls=calls), assistant("{}"))
    ]


def test_parquets_nulls_are_dropped_and_jsons_are_kept(tmp_path):
    tokenizer = tokenizer_for(real_template("qwen3"))
    rows = [
        {"messages": [user("Go."), assistant("", tool_calls=[each])], "tools": [tool]}
        for each, tool in ((CALL, TIDE), (call("wind", height=10), WIND))
    ]
    rows[0]["chat_template_kwargs"], rows[1]["chat_template_kwargs"] = (
        {"enable_thinking": False},
        {"other": 1},
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    splits = load_rows(tmp_path, tokenizer, tmp_path / "rows.parquet", "sft")
    assert [whole(tokenizer, example) for example in splits.train] == [
        official(tokenizer, row["messages"], tools=row["tools"]) for row in rows
    ]
    assert said(splits, "In 1 row,", "no option 'other'")
    messages = [user("Go."), assistant("", tool_calls=[call("tide", port=None)])]
    [example] = load_rows(tmp_path, tokenizer, [{"messages": messages}], "sft").train
    assert whole(tokenizer, example) == official(tokenizer, messages)


def test_what_a_template_cannot_write_is_counted(tmp_path):
    tokenizer = tokenizer_for(CHATML)
    rows = [
        {"messages": sailing(assistant(None, tool_calls=[CALL])), "tools": [TIDE]},
        {"messages": [user("3+4?"), assistant("7", reasoning_content="7")], "tools": [WIND]},
        {"messages": [user("3+5?"), assistant("8", thinking="Count."), user("Thanks.")], "tools": ["tide"]},
        {"messages": SAILING[:2]},
    ]
    splits = load_rows(tmp_path, tokenizer, rows, "sft", chat_template_kwargs={"style": "brief"})
    learned = [learned_texts(tokenizer, example) for example in splits.train]
    assert learned == [["At 14:10.<|im_end|>"], ["7<|im_end|>"], ["8<|im_end|>"]]
    for start, words in [
        ("In 1 row,", "leaves out a reply's tool_calls"),
        ("In 2 rows,", "leaves out the schemas in 'tools'"),
        ("In 2 rows,", "leaves out the reasoning"),
        ("In 1 row,", "holds no JSON schemas"),
        ("In 1 row,", "after the last reply"),
        ("In 3 rows,", "no option 'style'"),
        ("Dropped 1 row:", "rows.jsonl, line 4"),
    ]:
        assert said(splits, start, words), words
    with pytest.raises(UserError, match=r"line 1: the chat template writes nothing of the reply"):
        load_rows(tmp_path, tokenizer, rows[3:], "sft")


def test_a_row_that_the_template_refuses_or_makes_a_tie_is_dropped(tmp_path):
    replies = [
        assistant("7"),
        assistant("seven"),
        assistant("", tool_calls=[CALL, CALL]),
        assistant("8", reasoning_content="No."),
    ]
    rows = [{"prompt": "3+4?", "chosen": [reply], "rejected": "8"} for reply in replies]
    splits = load_rows(tmp_path, tokenizer_for(real_template("llama3_1")), rows, "dpo")
    assert len(splits.train) == 2
    assert said(splits, "Dropped 1 row:", "line 3: This model only supports single tool-calls")
    assert said(splits, "Dropped 1 row:", "differ only in what the template leaves out")


def test_many_refused_rows_stop_the_run_but_many_marked_ones_do_not(tmp_path):
    tokenizer = tokenizer_for(real_template("llama3_1"))

    def load(reply, count):
        replies = [assistant("7")] * (40 - count) + [reply] * count
        rows = [{"messages": [user(f"{number}?"), each]} for number, each in enumerate(replies)]
        return load_rows(tmp_path, tokenizer, rows, "sft")

    refused, marked = assistant("", tool_calls=[CALL, CALL]), assistant("7", weight=0)
    assert [len(load(refused, 5).train), len(load(marked, 39).train)] == [35, 1]
    with pytest.raises(UserError, match=r"line 35: .*single tool-calls.*\n.* 6 of 40 rows"):
        load(refused, 6)
    with pytest.raises(UserError, match="line 1: every reply is marked"):
        load(marked, 40)


def test_a_call_that_ends_with_a_token_of_its_own_is_learned_to_its_end(tmp_path):
    tokenizer, options = tokenizer_for(real_template("llama3_1")), {"builtin_tools": ["tide"]}
    [example] = load_rows(
        tmp_path, tokenizer, [{"messages": SAILING}], "sft", chat_template_kwargs=options
    ).train
    assert whole(tokenizer, example) == official(tokenizer, SAILING, **options)
    called = '<|python_tag|>tide.call(port="Zürich")<|eom_id|>'
    assert learned_texts(tokenizer, example) == [called, "At 14:10.<|eot_id|>"]


@pytest.mark.parametrize("prompt_type", [None, "qwen", "empty"])
def test_marked_replies_carry_no_loss(tmp_path, prompt_type):
    tokenizer = tokenizer_for(CHATML, eos_token="<|im_end|>")
    marks = [{"weight": 0}, {"loss": False}, {"loss_mask": 0}, {"train": "False"}, {"masked": True}]
    rows = [
        [user("3+4?"), assistant("WRONG", **mark), user("Again."), assistant("7", weight=1)] for mark in marks
    ]
    rows.append([user("3+4?"), assistant("7", weight=0.5), user("Again."), assistant("WRONG", weight=0.0)])
    rows.append([user("3+4?"), assistant("WRONG", weight=0)])
    splits = load_rows(
        tmp_path, tokenizer, [{"messages": row} for row in rows], "sft", prompt_type=prompt_type
    )
    assert [learned_texts(tokenizer, example) for example in splits.train] == [["7<|im_end|>"]] * 6
    assert "WRONG" in tokenizer.decode(splits.train[0].prompt)
    assert said(splits, "Dropped 1 row:", "marked") and said(splits, "In 1 row,", "other than 0 or 1")


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": [user([{"type": "image", "value": "a.png"}])]}, {}, "message 1 .* type 'image'"),
        ({"prompt": [user([{"type": "image_url", "image_url": {"url": "a"}}])]}, {}, "type 'image_url'"),
        ({"prompt": [user("a") | {"images": ["a.png"]}]}, {}, "has 'images'"),
        ({"prompt": [assistant("a", tool_calls=[{}]), user("a")]}, {}, "needs a function with a name"),
        ({"prompt": [user("a"), assistant("b", weight="heavy")]}, {}, "weight must be 0 or 1"),
        ({"chat_template_kwargs": "yes"}, {}, "line 1: chat_template_kwargs must be an object"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, {}, "cannot set chat_template"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, {}, "must be true or false"),
        ({}, {"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({}, {"chat_template_kwargs": {"enable_thinking": True}, "enable_thinking": False}, "differ"),
        ({}, {"chat_template_kwargs": {"style": 1}, "prompt_type": "qwen"}, "cannot take .*style"),
        ({}, {"chat_template_kwargs": {"enable_thinking": True}, "prompt_type": "empty"}, "no thinking mode"),
        ({}, {"chat_template_kwargs": {"tools": [TIDE]}, "prompt_type": "empty"}, "cannot take .*tools"),
        ({"prompt": SAILING}, {"prompt_type": "empty"}, "tool_calls .* need a chat template"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, row, settings, message):
    with pytest.raises(UserError, match=message):
        load_rows(tmp_path, tokenizer_for(QWEN), [{"prompt": "a", "answer": "b"} | row], "sft", **settings)


@pytest.mark.parametrize("prompt_type", [None, "qwen3"])
def test_the_runs_system_prompt_and_options_yield_to_a_rows_own(tmp_path, monkeypatch, prompt_type):
    tokenizer = tokenizer_for(real_template("qwen3"))
    own = {"role": "system", "content": "Mine."}
    rows = [
        {"prompt": "a"},
        {"prompt": [own, user("b")], "chat_template_kwargs": '{"enable_thinking": true}'},
    ]
    settings = {"system_prompt": "Be brief.", "chat_template_kwargs": {"enable_thinking": False}}
    given = [[{"role": "system", "content": "Be brief."}, user("a")], [own, user("b")]]
    texts = [
        tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=on
        )
        for messages, on in zip(given, (False, True), strict=True)
    ]
    splits = load_rows(tmp_path, tokenizer, rows, "grpo", prompt_type=prompt_type, **settings)
    assert [(p.text, p.messages) for p in splits.train] == list(zip(texts, given, strict=True))
    assert not splits.notices

    monkeypatch.chdir(tmp_path)
    tokenizer.save_pretrained("tokenizer")
    job = {"input": "rows.jsonl", "tokenizer_name_or_path": "tokenizer", "output_prefix": "out"}
    job |= {"handler_name": "R1AlpacaStyleInstructionHandler", "prompt_type": prompt_type, **settings}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert preprocess.main(["./job.yaml"]) == 0
    splits = load_rows(tmp_path, tokenizer, "out", "grpo", system_prompt="Late.")
    assert [prompt.text for prompt in splits.train] == texts
    assert said(splits, "In 2 rows,", "system_prompt has no effect")


def test_a_named_template_says_what_it_leaves_out(tmp_path):
    rows = [{"messages": [user("a"), assistant("b", reasoning_content="c")]}]
    splits = load_rows(tmp_path, tokenizer_for(QWEN), rows, "sft", prompt_type="qwen3")
    assert said(splits, "In 1 row,", "enable_thinking=true")
    rows = [{"prompt": "a", "tools": [TIDE]}]
    splits = load_rows(tmp_path, tokenizer_for(QWEN), rows, "grpo", prompt_type="empty")
    assert said(splits, "In 1 row,", "'tools' is left out")


@pytest.mark.parametrize(("prompt_type", "own"), [("qwen", "qwen2_5_base"), ("qwen3", "qwen3")])
def test_a_named_template_writes_the_runs_tools_and_arguments_given_as_text(tmp_path, prompt_type, own):
    tokenizer, options = tokenizer_for(real_template(own)), {"tools": [TIDE]}
    as_text = {"name": "tide", "arguments": '{"port": "Zürich"}'}
    rows = [{"messages": sailing(assistant(None, tool_calls=[as_text]))}]
    splits = load_rows(
        tmp_path, tokenizer, rows, "sft", prompt_type=prompt_type, chat_template_kwargs=options
    )
    assert whole(tokenizer, splits.train[0]).rstrip() == official(tokenizer, SAILING, **options)
    assert not splits.notices


def test_a_tokenizer_written_in_python_gives_the_same_text_and_loss(tmp_path):
    fast, slow = tokenizer_for(QWEN), ByT5Tokenizer(extra_ids=0, chat_template=QWEN)
    slow.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    talk = Talk(0)
    rows = [{"messages": [*talk.prompt(), talk.reply(talk.some_calls())]} for _ in range(8)]
    examples, others = (load_rows(tmp_path, each, rows, "sft").train for each in (slow, fast))
    for row, example, other in zip(rows, examples, others, strict=True):
        ids = slow.apply_chat_template(row["messages"], return_dict=False)
        assert [*example.prompt, *example.response] == ids[:-1]
        assert learned_texts(slow, example) == learned_texts(fast, other)


def test_a_reply_gains_no_space_from_a_tokenizer_that_starts_each_text_with_one(tmp_path):
    tokenizer, messages = sentencepiece_like(CHATML), [user("a b"), assistant("c d")]
    [example] = load_rows(tmp_path, tokenizer, [{"messages": messages}], "sft").train
    assert [*example.prompt, *example.response] == tokenizer.apply_chat_template(messages, return_dict=False)[
        :-1
    ]


def test_tokenizers_that_lack_something(tmp_path):
    rows = [{"messages": [user("a"), assistant("b")]}, {"messages": [user("a"), assistant("b")] * 2}]
    tokenizer = tokenizer_for(real_template("llama3"), eos_token=None, add_bos_token=True)
    for row, example in zip(rows, load_rows(tmp_path, tokenizer, rows, "sft").train, strict=True):
        assert whole(tokenizer, example) == official(tokenizer, row["messages"])
        assert whole(tokenizer, example).count(BOS) == 1
    with pytest.raises(UserError, match="no EOS token"):
        load_rows(tmp_path, tokenizer, rows, "sft", prompt_type="empty")
    for template, message in [
        (None, "no chat template"),
        ({"rag": "x"}, "none is named"),
        ("{% if", "refused"),
    ]:
        tokenizer.chat_template = template
        with pytest.raises(UserError, match=message):
            load_rows(tmp_path, tokenizer, rows, "sft")


def test_a_tokenizer_with_a_second_template_for_tools_uses_it(tmp_path):
    tokenizer = tokenizer_for(QWEN, chat_template={"default": CHATML, "tool_use": QWEN})
    rows = [{"messages": SAILING, "tools": [TIDE]}, {"messages": [user("a"), assistant("b")]}]
    assert [whole(tokenizer, example) for example in load_rows(tmp_path, tokenizer, rows, "sft").train] == [
        official(tokenizer, row["messages"], tools=row.get("tools")) for row in rows
    ]


def test_a_run_of_the_first_release_keeps_its_tokens(tmp_path):
    """The texts are those that the release gave for these rows."""
    tokenizer, asked = (
        tokenizer_for(real_template("qwen3")),
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n",
    )

    def first(row, algorithm, **settings):
        rows = [row | {"tools": [TIDE]}]
        return load_rows(tmp_path, tokenizer, rows, algorithm, Reading(every_row=True), **settings).train[0]

    assert whole(tokenizer, first({"prompt": "a", "answer": "b"}, "sft")) == f"{asked}b{EOS}"
    pair = first({"prompt": "a", "chosen": "b", "rejected": "c"}, "dpo")
    assert [tokenizer.decode(ids) for ids in (pair.prompt, pair.rejected)] == [asked, f"c{EOS}"]
    assert first({"prompt": [user("a"), assistant("So")]}, "grpo").text == asked + "So"
    marked = {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d")]}
    assert learned_texts(tokenizer, first(marked, "sft"))[0] == "b<|im_end|>"
    result = {"prompt": [user("a"), assistant("b"), {"role": "tool", "content": "c"}]}
    assert "<|im_start|>tool\nc<|im_end|>" in first(result, "grpo", prompt_type="qwen").text
