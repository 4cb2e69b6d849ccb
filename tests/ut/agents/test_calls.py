import json

import pytest

from mindspeed_rl_port.agents.calls import DEEPSEEK, GLM, HERMES, SYNTAXES, TAGGED
from tests.support.chat_models import Talk, real_template, tokenizer_for
from tests.support.dialogues import deepseek, deepseek_calls, glm_calls, hermes_calls, tagged_calls

LLAMA = SYNTAXES[-1]
TIDE = {"name": "tide", "arguments": {"port": "Zürich"}}
GOOD = hermes_calls("", [TIDE])


def test_well_formed_calls_are_those_that_transformers_reads():
    tokenizer = tokenizer_for(real_template("qwen3"))
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"},
    }
    grammar = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    for seed in range(50):
        reply = Talk(seed).reply(calls=1 + seed % 3)
        text = tokenizer.apply_chat_template([{"role": "user", "content": "?"}, reply], tokenize=False)
        prompt, header, sampled = text.rpartition(grammar["start_anchor"])
        expected = tokenizer.parse_response(sampled, grammar, prefix=prompt + header)["tool_calls"]
        assert HERMES.parse(sampled).functions == expected == [c["function"] for c in reply["tool_calls"]]


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ('{"name": "tide", "arguments": {"port": }}', "valid JSON: Expecting value"),
        ("", "valid JSON"),
        ("[1]", "a JSON object"),
        ('{"arguments": {}}', '"name"'),
        ('{"name": 7}', '"name"'),
        ('{"name": "tide", "port": "a"}', "an object of their own"),
        ('{"name": "tide", "arguments": [1]}', "arguments must be a JSON object"),
        ('{"name": "tide", "arguments": "a"}', "arguments must be valid JSON"),
        ('{"name": "tide", "arguments": {"a": NaN}}', "NaN is not"),
        ('{"name": "tide", "arguments": {"a": 1e999}}', "1e999 is not"),
        ('{"name": "tide", "arguments": {"a": "\\ud800"}}', "half a character"),
        pytest.param('{"name": "tide", "arguments": {"a": ' + "9" * 5000 + "}}", "valid JSON", id="digits"),
        pytest.param('{"name": "f", "arguments": {"a": ' + "[" * 99 + "]" * 99 + "}}", "nested", id="deep"),
        pytest.param("[" * 100_000, "nested", id="deeper"),
    ],
)
def test_a_malformed_call_stays_in_the_text_and_harms_no_other(body, why):
    broken = f"<tool_call>\n{body}\n</tool_call>"
    parsed = HERMES.parse(f"{broken}\n{GOOD}")
    [reason] = parsed.malformed
    assert why in reason
    assert (parsed.content, parsed.functions) == (broken, [TIDE])


def test_a_call_that_is_not_closed_is_malformed():
    unclosed = GOOD.removesuffix("</tool_call>")
    for reply in (unclosed + GOOD, GOOD + unclosed):
        parsed = HERMES.parse(reply)
        assert (parsed.functions, parsed.malformed) == ([TIDE], ["The call does not end with </tool_call>."])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "f"}', {}),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"name": "f", "arguments": {"code": "a\nb"}}', {"code": "a\nb"}),
    ],
)
def test_harmless_slips_are_read(body, arguments):
    assert HERMES.parse(f"<tool_call>{body}</tool_call>").functions == [{"name": "f", "arguments": arguments}]


@pytest.mark.parametrize("thought", ["<think>{}</think>", "{}</think>", "So. <think>{}</think>", "<think>{}"])
@pytest.mark.parametrize(("syntax", "write"), [(HERMES, hermes_calls), (DEEPSEEK, deepseek_calls)])
def test_a_call_in_reasoning_is_no_call(thought, syntax, write):
    reasoning = thought.format(write("", [{"name": "other", "arguments": {}}]))
    parsed = syntax.parse(write(reasoning, [TIDE]))
    assert parsed.functions == ([TIDE] if "</think>" in thought else [])
    assert parsed.content.startswith(reasoning)
    assert not parsed.malformed


def test_llama_calls_are_told_from_answers_in_json():
    call = json.dumps({"name": "tide", "parameters": TIDE["arguments"]})
    for reply in (call, f"<|python_tag|>{call}", '{"type": "function", ' + call[1:]):
        assert LLAMA.parse(reply).functions == [TIDE]
    for reply in ('{"name": "Bob", "age": 7}', f"You could call {call}", "{}"):
        parsed = LLAMA.parse(reply)
        assert (parsed.content, parsed.functions, parsed.malformed) == (reply, [], [])
    for reply in (call[:-1], f"{call}; {call}", "<|python_tag|>print(1)"):
        parsed = LLAMA.parse(reply)
        assert (parsed.content, parsed.functions, len(parsed.malformed)) == (reply, [], 1)


def test_a_malformed_deepseek_call_is_explained():
    reply = deepseek_calls("So.", [TIDE])
    assert "valid JSON" in DEEPSEEK.parse(reply.replace("}", "")).malformed[0]
    assert "function's name" in DEEPSEEK.parse(reply.replace(deepseek("tool sep"), "")).malformed[0]
    assert "does not end" in DEEPSEEK.parse(reply[:-50]).malformed[0]


TYPED = {
    "code": ({"type": "string"}, "\n  if a < b:\n    print('</function>')\n"),
    "digits": ({"type": "string"}, "007"),
    "json_text": ({"type": "string"}, '{"a": 1}'),
    "quoted": ({"type": ["string", "null"]}, '"a"'),
    "empty": ({"type": "string"}, ""),
    "count": ({"type": "integer"}, 7),
    "share": ({"anyOf": [{"type": "string"}, {"type": "number"}]}, 0.5),
    "flag": ({"type": "boolean"}, True),
    "nothing": ({"type": "string", "nullable": True}, None),
    "items": ({"type": "array"}, [1, "Zürich"]),
    "model": ({"$ref": "#/$defs/Port"}, {"deep": False}),
    "wrong": ({"type": "integer"}, "seven"),
    "two_values": ({"type": "integer"}, '1, "other": 2'),
}


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_6", "qwen3_coder_next", "glm4moe", "glm4_7"])
def test_tagged_arguments_come_back_as_the_template_was_given_them(name):
    properties = {key: schema for key, (schema, _) in TYPED.items()}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]
    arguments = {key: value for key, (_, value) in TYPED.items()} | {"undeclared": "3"}
    functions = [{"name": "f", "arguments": arguments}, {"name": "g", "arguments": {}}]
    reply = {"role": "assistant", "content": "So.", "tool_calls": [{"function": f} for f in functions]}
    text = tokenizer_for(real_template(name)).apply_chat_template(
        [{"role": "user", "content": "?"}, reply], tokenize=False
    )
    syntax, header = (GLM, "<|assistant|>") if name.startswith("glm") else (TAGGED, "assistant\n")
    parsed = syntax.parse(text.rpartition(header)[2].removesuffix("<|im_end|>\n"), tools)
    assert parsed.functions == functions and not parsed.malformed and parsed.content.endswith("So.")


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (json.dumps(TIDE), "<function=NAME>"),
        ("<function=tide>\n<parameter=port>\na\n</parameter>", "</function>"),
        ("<function=tide>\nport=a\n</function>", "<parameter=NAME>"),
        ("<function=tide>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>", "</parameter>"),
    ],
)
def test_a_malformed_tagged_call_spares_the_next(body, why):
    parsed = TAGGED.parse(f"<tool_call>\n{body}\n</tool_call>\n{tagged_calls('', [TIDE])}")
    assert parsed.functions == [TIDE] and why in parsed.malformed[0] and body in parsed.content


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (json.dumps(TIDE), "function's name"),
        ("<arg_key>port</arg_key><arg_value>a</arg_value>", "function's name"),
        ("tide port=a", "<arg_key>NAME"),
        ("tide<arg_key>a</arg_key><arg_value>1<arg_key>b</arg_key><arg_value>2</arg_value>", "</arg_value>"),
    ],
)
def test_a_malformed_glm_call_spares_the_next(body, why):
    parsed = GLM.parse(glm_calls(f"<tool_call>{body}</tool_call>", [TIDE]))
    assert parsed.functions == [TIDE] and why in parsed.malformed[0] and body in parsed.content
