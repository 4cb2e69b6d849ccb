"""The built-in named templates. They write what the Qwen models' chat templates do, where slots cannot."""

from itertools import groupby
from typing import Any

from mindspeed_rl_port.data import thinking
from mindspeed_rl_port.data.conversation import Conversation
from mindspeed_rl_port.data.examples import Tokenizer
from mindspeed_rl_port.data.messages import Message
from mindspeed_rl_port.data.slot_formats import THINKING_IS_OFF, SlotFormat, Template
from mindspeed_rl_port.data.thinking import CLOSE, NO_THOUGHT, OPEN
from mindspeed_rl_port.data.tool_calls import Call, prompt_json, with_arguments
from mindspeed_rl_port.data.writers import EARLIER_REASONING, plain_content

CHATML_REPLY = "<|im_start|>assistant\n"
TOOL_RESULT = "<tool_response>\n{}\n</tool_response>"
_TOOL_CALL = '<tool_call>\n{{"name": {}, "arguments": {}}}\n</tool_call>'
# The models were trained on this wording, so it must not change.
_TOOLS = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n{}\n</tools>\n\n"
    "For each function call, return a json object with function name and arguments within "
    "<tool_call></tool_call> XML tags:\n{}"
)


class QwenFormat(SlotFormat):
    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        super().__init__(tokenizer, template)
        self._options.add("tools")

    def _system(self, conversation: Conversation, own: str) -> str:
        if not (tools := conversation.options.get("tools")):
            return super()._system(conversation, own)
        # The tools on offer replace any that the default message describes.
        return with_tools(own or self._template.default_system.partition("\n\n# Tools")[0], tools)

    def _questions(self, asked: Conversation, system: str) -> list[str]:
        """Results in a row share one turn, and the reply's header comes only after the last message."""
        turns = []
        for role, group in groupby(asked.messages, lambda message: message["role"]):
            contents = list(map(plain_content, group))
            if role == "tool":
                results = "\n".join(map(TOOL_RESULT.format, contents))
                turns.append(f"<|im_start|>user\n{results}<|im_end|>\n")
            else:
                turns += ["".join(self._fill(self._template.format_user, text)) for text in contents]
        return [*(turn.removesuffix(CHATML_REPLY) for turn in turns), CHATML_REPLY]

    def _reply(self, conversation: Conversation, turn: int) -> tuple[str, str]:
        """Qwen3 keeps the reasoning since the last question, and gives only the last reply an empty block."""
        messages = conversation.messages
        text, is_last = plain_content(messages[turn] | {"tool_calls": None}), turn + 1 == len(messages)
        calls = list(map(self._call, messages[turn].get("tool_calls", ())))
        if not self._template.reasons:
            return "", _joined("\n", text, *calls)
        thought, answer = thinking.split_thought(text)
        thought = thought.strip("\n")
        answer = _joined("\n", answer.lstrip("\n") if is_last or CLOSE in text else answer, *calls)
        is_earlier = any(map(_is_question, messages[turn:]))
        if thought and (is_earlier or (is_last and self._skips_thinking(conversation))):
            conversation.findings.append(EARLIER_REASONING if is_earlier else THINKING_IS_OFF)
        elif thought:
            return "", f"{OPEN}\n{thought}\n{CLOSE}\n\n{answer}"
        return NO_THOUGHT if is_last else "", answer

    def _call(self, call: Call) -> str:
        """Qwen3 writes arguments that are text as they are, and Qwen2.5 takes only objects."""
        takes_text = self._template.reasons
        function = with_arguments(call, takes_text, takes_objects=True)["function"]
        arguments = function["arguments"]
        is_written = takes_text and isinstance(arguments, str)
        return _TOOL_CALL.format(
            prompt_json(function["name"]), arguments if is_written else prompt_json(arguments)
        )

    def _earlier_reply(self, conversation: Conversation, turn: int) -> str:
        return self._reply(conversation, turn)[1]

    def _prefill_pieces(self, conversation: Conversation, prefill: str) -> list[str]:
        if not prefill or (thinking.opens(prefill) and thinking.is_open(prefill)):
            return super()._prefill_pieces(conversation, prefill)
        return list(self._reply(conversation, len(conversation.messages) - 1))


def with_tools(system: str, schemas: list[Any]) -> str:
    example = _TOOL_CALL.format("<function-name>", "<args-json-object>")
    return _joined("\n\n", system, _TOOLS.format("\n".join(map(prompt_json, schemas)), example))


def _is_question(message: Message) -> bool:
    content = message["content"]
    is_result = content.startswith("<tool_response>") and content.endswith("</tool_response>")
    return message["role"] == "user" and not is_result


def _joined(separator: str, *parts: str) -> str:
    return separator.join(filter(None, parts))
