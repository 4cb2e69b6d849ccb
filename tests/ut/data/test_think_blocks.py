"""Prompts that leave a think block open, for those who read a reply and those who write one."""

from dataclasses import replace

import pytest
from transformers import ByT5Tokenizer

from mindspeed_rl_port.data.replies import reply_text
from mindspeed_rl_port.rewards.verifiers import BUILT_IN
from simulator.tiny_tokenizer import CHATML
from tests.support.chat_models import learned_texts, load_rows, real_template, tokenizer_for

OPENS_THINK = CHATML.replace("assistant\\n", "assistant\\n<think>\\n")
SAMPLED = "So.</think><answer>\\boxed{4}</answer>"


def asked(question, *prefill):
    return [{"role": "user", "content": question}, *({"role": "assistant", "content": c} for c in prefill)]


def template_of(name):
    return {"opens": OPENS_THINK, "chatml": CHATML}.get(name) or real_template(name)


@pytest.mark.parametrize("name", ["opens", "deepseekv3", "deepseek_r1_distill", "qwen3_thinking_2507"])
def test_a_perfect_answer_after_an_open_block_gets_every_reward(tmp_path, name):
    tokenizer = tokenizer_for(template_of(name))
    [prompt] = load_rows(tmp_path, tokenizer, [{"prompt": "2+2?"}], "grpo").train
    text = reply_text(tokenizer, prompt, tokenizer.encode(SAMPLED))
    assert text == "<think>\n" + SAMPLED
    assert sum(BUILT_IN[verifier](text, "4", {}) for verifier in ("format", "base_acc", "strict_format")) == 3


@pytest.mark.parametrize(
    ("name", "prompt_type", "messages", "block"),
    [
        ("chatml", None, asked("q", "<think>Let me"), "<think>Let me"),
        ("chatml", None, asked("q", "Well.\n<think>\nFirst"), "<think>\nFirst"),
        ("chatml", None, asked("q", "<think>a</think>So"), ""),
        ("chatml", None, asked("Reason in <think> tags."), ""),
        ("chatml", None, asked("Begin so:\n<think>"), ""),
        ("chatml", None, asked("Assistant: <think>", "So"), ""),
        ("chatml", None, asked("q", "<think>cut") + asked("Go on."), ""),
        ("opens", None, asked("Use <think>.", "<think>\nLet me"), "<think>\nLet me"),
        ("opens", None, asked("q", "a</think>So"), ""),
        ("llama3_1", None, asked("q", "<think>Let me"), "<think>Let me"),
        ("llama3_1", None, asked("Use\n<think>"), ""),
        ("deepseekv3", None, asked("q", "<think>Let me"), "<think>\nLet me"),
        ("qwen3", None, asked("q", "<think>\nLet me"), "<think>\nLet me"),
        ("qwen3", "qwen3", asked("q", "<think>\nLet me"), "<think>\nLet me"),
        ("qwen3", "qwen3", asked("q"), ""),
        ("qwen3", "qwen_r1", asked("q"), ""),
        ("chatml", "empty", asked("User: Use <think> tags. 2+2?\nAssistant: <think>"), "<think>"),
        ("chatml", "empty", asked("2+2? Let me solve it.\n<think>\n"), "<think>\n"),
        ("chatml", "empty", asked("2+2? Start your reply with <think>"), ""),
        ("chatml", "empty", asked("Reason after <think>. 2+2?"), ""),
    ],
)
def test_only_a_block_in_the_assistants_turn_is_open(tmp_path, name, prompt_type, messages, block):
    tokenizer = tokenizer_for(template_of(name))
    [prompt] = load_rows(tmp_path, tokenizer, [{"prompt": messages}], "grpo", prompt_type=prompt_type).train
    for each in (prompt, replace(prompt, messages=())):  # the second is as preprocessed data has it
        assert reply_text(tokenizer, each, tokenizer.encode("x")) == block + "x"


@pytest.mark.parametrize("name", ["opens", "deepseekv3", "qwen3", "qwen3_thinking_2507"])
@pytest.mark.parametrize("thinking", [True, False])
def test_a_prefill_that_opens_the_block_opens_it_once(tmp_path, name, thinking):
    tokenizer, rows = tokenizer_for(template_of(name)), [{"prompt": asked("q", "<think>\nLet me")}]
    [prompt] = load_rows(tmp_path, tokenizer, rows, "grpo", enable_thinking=thinking).train
    assert prompt.text.endswith("<think>\nLet me") and prompt.text.count("think>") == 1


@pytest.mark.parametrize("is_python", [False, True])
def test_tags_stay_in_a_reply_though_the_tokenizer_calls_them_special(tmp_path, is_python):
    tokenizer = ByT5Tokenizer(extra_ids=0, chat_template=CHATML) if is_python else tokenizer_for(CHATML)
    tags = ["<think>", "</think>", "<answer>", "</answer>", "<tool_call>", "<|im_start|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": tags})
    [prompt] = load_rows(tmp_path, tokenizer, [{"prompt": "q"}], "grpo").train
    ids = tokenizer.encode(f"<think>{SAMPLED}<|im_start|><tool_call>", add_special_tokens=False)
    assert reply_text(tokenizer, prompt, [*ids, len(tokenizer) + 5]) == f"<think>{SAMPLED}<tool_call>"


@pytest.mark.parametrize(
    ("name", "reply", "written", "notice"),
    [
        ("opens", "<think>\na</think>b", "<think>\na</think>b", None),
        ("opens", "<think>a</think>b", "<think>a</think>b", None),
        ("opens", "a</think>b", "<think>\na</think>b", None),
        ("opens", "b", "b", "it has no open block"),
        ("opens", "<think>\na", "<think>\na", "never closes"),
        ("deepseekv3", "a</think>b", "<think>\na</think>b", None),
        ("deepseekv3", "<think>\na</think>b", "b", "leaves out the reasoning"),
        ("qwen3_thinking_2507", "a\n</think>\n\nb", "<think>\na\n</think>\n\nb", None),
        ("qwen3_thinking_2507", "a</think>b", "<think>\na\n</think>\n\nb", None),
        ("qwen3_thinking_2507", "b", "<think>\n\n</think>\n\nb", None),
        ("qwen3_thinking_2507", "<think>a", "<think>\n\n</think>\n\n<think>a", "never closes"),
    ],
)
@pytest.mark.parametrize("history", [[], asked("p", "r")])
def test_a_learned_reply_opens_the_block_once(tmp_path, name, reply, written, notice, history):
    tokenizer = tokenizer_for(template_of(name))
    messages = history + asked("q?", reply)
    shown = load_rows(tmp_path, tokenizer, [{"messages": messages}], "sft")
    rows = [{"prompt": messages[:-1], "chosen": reply, "rejected": "c</think>d"}]
    paired = load_rows(tmp_path, tokenizer, rows, "dpo")
    [example], [pair] = shown.train, paired.train
    for ids in ([*example.prompt, *example.response], [*pair.prompt, *pair.chosen]):
        turn = tokenizer.decode(ids[:-1]).rpartition("q?")[2]
        assert (
            turn.removeprefix("<|im_end|>\n<|im_start|>assistant\n").removeprefix("<\uff5cAssistant\uff5c>")
            == written
        )
    for splits in (shown, paired):
        assert any(notice in text for text in splits.notices) if notice else not splits.notices


def test_a_raw_prompt_that_opens_the_block_is_not_followed_by_a_second_tag(tmp_path):
    tokenizer = tokenizer_for(CHATML, eos_token="<|im_end|>")
    rows = [
        {"prompt": "User: q\nAssistant: <think>", "answer": reply} for reply in ("<think>a</think>b", "b")
    ]
    splits = load_rows(tmp_path, tokenizer, rows, "sft", prompt_type="empty")
    assert [learned_texts(tokenizer, e) for e in splits.train] == [["a</think>b<|im_end|>"], ["b<|im_end|>"]]
    assert "<think> is left out" in splits.notices[0] and "never closes" in splits.notices[1]


def test_a_pair_goes_on_from_a_prefill(tmp_path):
    tokenizer = tokenizer_for(real_template("qwen3"))
    rows = [{"prompt": asked("q", "It is"), "chosen": " 4.", "rejected": " 5."}]
    [pair] = load_rows(tmp_path, tokenizer, rows, "dpo").train
    text = tokenizer.apply_chat_template(asked("q", "It is 4."), tokenize=False)
    assert tokenizer.decode([*pair.prompt, *pair.chosen]) + "\n" == text
    assert tokenizer.decode(pair.chosen) == " 4.<|im_end|>"
