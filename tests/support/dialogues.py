"""A dialogue whose replies are scripted, on a real chat template."""

import json
from datetime import datetime
from functools import cache, partial

import numpy as np

from mindspeed_rl_port.agents.dialogue import Dialogue, Template
from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.data.row_reader import Reading
from mindspeed_rl_port.rollout.turns import Turn
from tests.support.chat_models import load_rows, real_template, tokenizer_for

READING = Reading(datetime.now())


def deepseek(name):
    return f"<\uff5c{name.replace(' ', '▁')}\uff5c>"


def hermes_calls(text, functions):
    return "\n".join(
        [text] * bool(text)
        + [f"<tool_call>\n{json.dumps(f, ensure_ascii=False)}\n</tool_call>" for f in functions]
    )


def tagged_calls(text, functions):
    def block(function):
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in function["arguments"].items()}
        inside = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
        return f"<tool_call>\n<function={function['name']}>\n{inside}</function>\n</tool_call>"

    return f"{text}\n\n" * bool(text) + "\n".join(map(block, functions))


def glm_calls(text, functions, gap="\n"):
    def block(function):
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in function["arguments"].items()}
        inside = "".join(
            f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}" for k, v in values.items()
        )
        return f"{gap}<tool_call>{function['name']}{gap}{inside}</tool_call>"

    return text + "".join(map(block, functions))


def llama_calls(text, functions):
    [function] = functions
    return json.dumps({"name": function["name"], "parameters": function["arguments"]}, ensure_ascii=False)


def deepseek_calls(text, functions, form="function{sep}{name}\n```json\n{arguments}\n```", between="\n"):
    calls = [
        deepseek("tool call begin")
        + form.format(
            sep=deepseek("tool sep"), name=f["name"], arguments=json.dumps(f["arguments"], ensure_ascii=False)
        )
        + deepseek("tool call end")
        for f in functions
    ]
    return text + deepseek("tool calls begin") + between.join(calls) + deepseek("tool calls end")


def model_of(name):
    """How it writes calls, and the token that ends its turn."""
    if name.startswith("llama"):
        return llama_calls, "<|eot_id|>"
    if name.startswith("glm"):
        return partial(glm_calls, gap="\n" * (name == "glm4moe")), "<|observation|>"
    if name == "deepseekv3_v5":
        return lambda *reply: deepseek_calls(*reply, "{name}{sep}{arguments}", ""), deepseek(
            "end of sentence"
        )
    if name.startswith("deepseek"):
        return deepseek_calls, deepseek("end of sentence")
    if name.startswith(("qwen3_5", "qwen3_6", "qwen3_coder")):
        return tagged_calls, "<|im_end|>"
    return hermes_calls, "<|im_end|>"


@cache
def template_of(name, prompt_type=None, parser=None, **settings):
    tokenizer = tokenizer_for(real_template(name))
    tokenizer.add_tokens(["<tool_response>", "</tool_response>"])
    if name.startswith("glm"):
        tokenizer.add_tokens(["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"], special_tokens=True)
    stops = tokenizer.convert_tokens_to_ids([model_of(name)[1], "<|endoftext|>"])
    return Template(tokenizer, RowSettings(prompt_type=prompt_type, **settings), READING, stops, parser)


def prompts_of(folder, template, rows, **settings):
    """As a run loads them."""
    return load_rows(
        folder, template.tokenizer, rows, "grpo", READING, keep_duplicates=True, **settings
    ).train


class Scripted:
    def __init__(self, template, prompt):
        self.dialogue, self.tokenizer = Dialogue(template, prompt), template.tokenizer
        self.messages = self.dialogue.opening
        self.turns = []

    def ids(self, messages, tools=None):
        return self.dialogue.context(messages, tools).ids.tolist()

    def say(self, reply, messages=None, tools=None):
        """The model samples `reply`, which is text or ids."""
        context = self.dialogue.context(self.messages if messages is None else messages, tools)
        ids = np.array(self.tokenizer.encode(reply) if isinstance(reply, str) else reply)
        self.turns.append([*context.ids.tolist(), *ids.tolist()])
        return self.dialogue.reply(context, Turn(context.ids, ids, ids * 0.0, ids * 0, "stop"))

    def bytewise(self, text):
        """Ids that the tokenizer would never choose for the text."""
        added = self.tokenizer.added_tokens_decoder
        return [
            byte
            for i in self.tokenizer.encode(text)
            for byte in (
                [i]
                if i in added
                else self.tokenizer.convert_tokens_to_ids(list(self.tokenizer.convert_ids_to_tokens(i)))
            )
        ]
