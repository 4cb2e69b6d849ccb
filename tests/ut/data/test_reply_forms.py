"""Where a reply ends and what is read of it, under the real templates of gpt-oss, GLM and others."""

from contextlib import nullcontext

import pytest

from mindspeed_rl_port.agents.dialogue import Template
from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.data.replies import sampled_text
from mindspeed_rl_port.data.stop_tokens import turn_endings
from mindspeed_rl_port.data.templates import prompt_format
from mindspeed_rl_port.errors import UserError
from tests.support.chat_models import EOS, call, learned_texts, load_rows, real_template, tokenizer_for
from tests.support.dialogues import READING, Scripted, prompts_of

QUESTION, ANSWER = {"role": "user", "content": "When?"}, {"role": "assistant", "content": "At 7"}
ANALYSIS, FINAL = "<|channel|>analysis<|message|>High tide", "<|channel|>final<|message|>At 7"
WHOLE = f"{ANALYSIS}<|end|><|start|>assistant{FINAL}"


@pytest.fixture
def harmony():
    return tokenizer_for(real_template("gptoss"), eos_token="<|return|>")


@pytest.mark.parametrize(
    ("name", "prompt_type", "expected"),
    [
        ("gptoss", None, {"<|return|>"}),  # at <|end|>, a reply would stop before its answer
        ("glm4moe", None, {"<|user|>", EOS}),
        ("qwen3", None, {"<|im_end|>"}),
        ("qwen3", "qwen", {"<|im_end|>"}),
        ("qwen3", "qwen3", {"<|im_end|>"}),
        ("llama3_1", None, {"<|eot_id|>"}),
    ],
)
def test_sampling_stops_where_a_whole_reply_ends(tmp_path, name, prompt_type, expected):
    tokenizer, rows = tokenizer_for(real_template(name)), [{"messages": [QUESTION, ANSWER] * 4}]
    examples = load_rows(tmp_path, tokenizer, rows, "sft", prompt_type=prompt_type).train
    chat = prompt_format(tokenizer, RowSettings(prompt_type=prompt_type), READING)
    assert set(tokenizer.convert_ids_to_tokens(list(turn_endings(tokenizer, chat, examples)))) == expected


@pytest.mark.parametrize("key", ["thinking", "reasoning_content"])
def test_gpt_oss_learns_its_reasoning(tmp_path, harmony, key):
    rows = [{"messages": [QUESTION, ANSWER | {key: "High tide"}]}]
    (example,) = load_rows(tmp_path, harmony, rows, "sft").train
    assert learned_texts(harmony, example) == [f"{WHOLE}<|return|>"]


@pytest.mark.parametrize(
    ("sampled", "read"),
    [(WHOLE, "<think>High tide</think>At 7"), (FINAL, "At 7"), (ANALYSIS, "<think>High tide")],
)
def test_gpt_oss_channels_are_read_as_a_think_block_and_an_answer(harmony, sampled, read):
    assert sampled_text(harmony, harmony.encode(sampled)) == read


@pytest.mark.parametrize("sampled", [WHOLE, FINAL])
def test_an_agents_next_turn_has_only_the_answer_of_gpt_oss(tmp_path, harmony, sampled):
    template = Template(harmony, RowSettings(), READING, [harmony.eos_token_id])
    model = Scripted(template, *prompts_of(tmp_path, template, [{"prompt": [QUESTION]}]))
    message = model.say(f"{sampled}<|return|>").message
    assert message["content"] == ANSWER["content"]
    text = harmony.decode(model.ids([QUESTION, message, QUESTION]))
    assert text.endswith(f"assistant{FINAL}<|end|><|start|>user<|message|>When?<|end|><|start|>assistant")


@pytest.mark.parametrize(("name", "is_read"), [("gptoss", False), ("glm4moe", True), ("glm4_7", True)])
def test_a_run_with_tools_is_refused_only_where_calls_cannot_be_read(tmp_path, name, is_read):
    template = Template(tokenizer_for(real_template(name)), RowSettings(), READING, [])
    refusal = pytest.raises(UserError, match="does not write tool calls in a form that can be read back")
    with nullcontext() if is_read else refusal:
        template.check(*prompts_of(tmp_path, template, [{"prompt": [QUESTION]}]), uses_tools=True)


def test_a_tools_result_is_refused_in_a_demonstration_for_gpt_oss(tmp_path, harmony):
    caller = {"role": "assistant", "content": "", "tool_calls": [call("tide", port="Hull")]}
    rows = [{"messages": [QUESTION, caller, {"role": "tool", "content": "7"}, ANSWER]}]
    with pytest.raises(UserError, match="The template cannot write 1 of 1 rows"):
        load_rows(tmp_path, harmony, rows, "sft")
