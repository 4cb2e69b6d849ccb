"""Random conversations under real chat templates, against transformers' own apply_chat_template."""

import json
import re

import pytest

from tests.support.chat_models import Talk, learned_texts, load_rows, real_template, schema, tokenizer_for

ROWS = 40
CHATML = r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)"
LLAMA = r"assistant<\|end_header_id\|>\n\n(.*?<\|eot_id\|>)"
# DeepSeek's replies have no header after a result, nor have R1's calls after its first.
DEEPSEEK = r"(?:<.Assistant.>|<.tool▁outputs▁end.>|(?=\n<.tool▁call▁begin))(.*?<.end▁of▁sentence.>)"
# For each template, where the assistant's part lies in its text.
REPLIES = {
    "qwen2_5": CHATML,
    "qwen3": CHATML,
    "qwen3_thinking_2507": CHATML,
    "qwen3_5_think": CHATML,
    "deepseekv3": DEEPSEEK,  # R1's
    "deepseek_r1_distill": DEEPSEEK,
    "llama3": LLAMA,
    "llama3_1": LLAMA,
}
# The words of start-up's notice for each kind of part that a template leaves out.
NAMED_AS = {"thought": "reasoning", "call": "tool_calls", "schema": "'tools'", "answer": "role assistant"}
NO_THOUGHT = "<think>\n\n</think>\n\n"


@pytest.fixture(params=REPLIES)
def name(request):
    return request.param


@pytest.fixture
def tokenizer(name):
    return tokenizer_for(real_template(name))


@pytest.fixture
def talk(name):
    return Talk(name, most_calls=1 if name == "llama3_1" else 3)  # it refuses several calls in a turn


@pytest.fixture
def official(name, tokenizer):
    def official(row, messages, **options):
        messages = json.loads(json.dumps(messages))
        for message in messages if name.startswith("deepseek") else ():
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        options |= row.get("chat_template_kwargs", {})
        return tokenizer.apply_chat_template(messages, tools=row.get("tools"), tokenize=False, **options)

    return official


def counted(notices, words):
    return [
        int(re.search(r"\d+", notice)[0]) for notice in notices if words in notice and notice[:3] == "In "
    ]


def assert_losses_are_counted(rows, texts, notices):
    """Each kind of part that is missing from some row's text is named, with the number of such rows."""
    pattern = r"(thought|call|schema|answer|question|result|system)\d+x"
    lost = [
        {part[1] for part in re.finditer(pattern, json.dumps(row)) if part[0] not in text}
        for row, text in zip(rows, texts, strict=True)
    ]
    assert set().union(*lost) <= NAMED_AS.keys()
    for kind, words in NAMED_AS.items():
        counts = counted([notice for notice in notices if "leaves out" in notice], words)
        assert max(counts, default=0) <= sum(kind in kinds for kinds in lost) <= sum(counts), kind


def is_blank(reply):
    return not re.sub(r"<.(im_end|eot_id|end▁of▁sentence).>$", "", reply).strip()


def test_demonstrations_are_the_templates_text(tmp_path, name, tokenizer, talk, official):
    rows = [
        {"messages": [*talk.prompt(), talk.reply(talk.some_calls())], **talk.columns()} for _ in range(ROWS)
    ]
    splits = load_rows(tmp_path, tokenizer, rows, "sft")
    texts = [official(row, row["messages"]) for row in rows]
    kept = [(r, t) for r, t in zip(rows, texts, strict=True) if not all(map(is_blank, replies_in(name, t)))]
    dropped = [notice for notice in splits.notices if notice.startswith("Dropped")]
    assert [int(notice.split()[1]) for notice in dropped] == [ROWS - len(kept)] * (len(kept) < ROWS)
    for (row, text), example in zip(kept, splits.train, strict=True):
        replies = [reply for reply in re.finditer(REPLIES[name], text, re.DOTALL) if not is_blank(reply[1])]
        ids, text = [*example.prompt, *example.response], text[: replies[-1].end()]
        assert tokenizer.decode(ids) == text
        # Where a token would span prompt and reply, a single reply's prompt has the ids that sampling has.
        asked = tokenizer.decode(example.prompt)
        assert ids in (tokenizer.encode(text), tokenizer.encode(asked) + tokenizer.encode(text[len(asked) :]))
        for learned, reply in zip(learned_texts(tokenizer, example), replies, strict=True):
            # Only a think block that the template gives to the model may be left unlearned.
            assert reply[1].endswith(learned.lstrip())
            given = reply[1].removesuffix(learned.lstrip()).strip()
            gives_block = (
                name in ("qwen3_thinking_2507", "qwen3_5_think", "deepseekv3")
                or "chat_template_kwargs" in row
            )
            assert given in (("", "<think>", NO_THOUGHT.strip()) if gives_block else ("",))
    assert_losses_are_counted(*zip(*kept, strict=True), splits.notices)


def replies_in(name, text):
    return re.findall(REPLIES[name], text, re.DOTALL)


def test_a_prompt_and_either_reply_are_the_templates_text(tmp_path, name, tokenizer, talk, official):
    def drawn_reply():
        reply = talk.reply(talk.some_calls())
        return reply | {"content": reply["content"] + talk.text("answer")}

    rows = [
        {"prompt": talk.prompt(), "chosen": [drawn_reply()], "rejected": [drawn_reply()], **talk.columns()}
        for _ in range(ROWS)
    ]
    splits, both_texts = load_rows(tmp_path, tokenizer, rows, "dpo"), []
    for row, pair in zip(rows, splits.train, strict=True):
        asked = official(row, row["prompt"], add_generation_prompt=True)
        texts = [official(row, row["prompt"] + row[side]) for side in ("chosen", "rejected")]
        for text, reply in zip(texts, (pair.chosen, pair.rejected), strict=True):
            assert tokenizer.decode([*pair.prompt, *reply]) == text.removesuffix("\n")
            assert not re.search(r"(question|result|system)\d", tokenizer.decode(reply))
        if all(text.startswith(asked) for text in texts):
            assert pair.prompt.tolist() == tokenizer.encode(asked)
        assert not any(word in tokenizer.decode(pair.prompt) for word in own_words(row))
        both_texts.append("".join(texts))
    assert_losses_are_counted(rows, both_texts, splits.notices)


def own_words(row):
    return re.findall(r"[a-z]+\d+x", json.dumps([row["chosen"], row["rejected"]]).replace("\\n", " "))


def test_prompts_and_prefills_are_the_templates_text(tmp_path, tokenizer, talk, official):
    prefills = [[{"role": "assistant", "content": talk.text("answer")}] * (i % 2) for i in range(ROWS)]
    rows = [{"prompt": talk.prompt() + prefill, **talk.columns()} for prefill in prefills]
    splits = load_rows(tmp_path, tokenizer, rows, "grpo")
    for row, prefill, prompt in zip(rows, prefills, splits.train, strict=True):
        ending = {"continue_final_message" if prefill else "add_generation_prompt": True}
        assert prompt.text == official(row, row["prompt"], **ending)
        assert prompt.ids.tolist() == tokenizer.encode(prompt.text)
        options = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {}), **ending}
        assert tokenizer.apply_chat_template(list(prompt.messages), tokenize=False, **options) == prompt.text
    assert_losses_are_counted(rows, [prompt.text for prompt in splits.train], splits.notices)


@pytest.mark.parametrize(
    ("prompt_type", "own", "thinking"),
    [("qwen", "qwen2_5_base", None), ("qwen3", "qwen3", True), ("qwen3", "qwen3", False)],
)
def test_named_templates_write_what_their_models_own_do(tmp_path, prompt_type, own, thinking):
    talk = Talk(prompt_type)

    def reply():
        """Qwen2.5 has no reasoning_content. With thinking off, a last reply is meant to lose it."""
        message = talk.reply(talk.some_calls())
        return message if thinking else without_reasoning(message) | {"content": talk.text("answer")}

    def without_reasoning(message):
        return {key: value for key, value in message.items() if key != "reasoning_content"}

    def prompt():
        return [message if own == "qwen3" else without_reasoning(message) for message in talk.prompt()]

    def texts(rows, algorithm, named):
        tokenizer = tokenizer_for(real_template(own))
        settings = {"prompt_type": prompt_type if named else None, "enable_thinking": thinking}
        for example in load_rows(tmp_path, tokenizer, rows, algorithm, **settings).train:
            if algorithm == "grpo":
                yield example.text
            elif algorithm == "dpo":
                yield [tokenizer.decode(ids).rstrip("\n") for ids in (example.prompt, example.chosen)]
            else:
                yield tokenizer.decode([*example.prompt, *example.response]).removesuffix("\n")
                yield [text.removesuffix("\n") for text in learned_texts(tokenizer, example)][-1]

    prefill = [{"role": "assistant", "content": "So"}]
    for algorithm, rows in {
        "sft": [{"messages": [*prompt(), reply()]} for _ in range(ROWS)],
        "dpo": [{"prompt": prompt(), "chosen": [reply()], "rejected": [reply()]} for _ in range(ROWS)],
        "grpo": [{"prompt": prompt() + prefill * (number % 2)} for number in range(ROWS)],
    }.items():
        for row in rows[::3]:
            row["tools"] = [schema(talk.word("schema"), port="string"), schema("海")]
        # The tests above hold the second of these to transformers.
        assert list(texts(rows, algorithm, named=True)) == list(texts(rows, algorithm, named=False))
