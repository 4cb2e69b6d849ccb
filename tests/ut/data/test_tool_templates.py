"""MindSpeed-RL's two tool templates, against Qwen2.5's own chat template."""

import pytest

from mindspeed_rl_port.config.service_tools import CODE_SCHEMA, SEARCH_SCHEMA
from tests.support.chat_models import load_rows, real_template, schema, tokenizer_for

REPLY = "<|im_start|>assistant\n"
ASK_FOR_BOX = "The answer format must be: \\boxed{'The final answer goes here.'}\n"


@pytest.mark.parametrize(("name", "own"), [("qwen_retool", CODE_SCHEMA), ("qwen_search_tool", SEARCH_SCHEMA)])
@pytest.mark.parametrize("offered", ["none", "its own", "another"])
def test_the_tools_are_described_once(name, own, offered, tmp_path):
    tools = {"none": None, "its own": [own], "another": [schema("tide", port="string")]}[offered]
    tokenizer, question = tokenizer_for(real_template("qwen2_5")), {"role": "user", "content": "2 + 2?"}
    row = {"prompt": [question], "answer": "4", "tools": tools}
    examples = load_rows(tmp_path, tokenizer, [row], "grpo", prompt_type=name).train
    messages = [{"role": "system", "content": "You are a helpful assistant."}, question]
    official = tokenizer.apply_chat_template(messages, tools=tools or [own], tokenize=False)
    assert tokenizer.decode(examples[0].ids) == official + ASK_FOR_BOX + REPLY
