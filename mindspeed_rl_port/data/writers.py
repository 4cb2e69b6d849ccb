"""Writes a conversation as text: by the tokenizer's chat template, or by joining its contents."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

from mindspeed_rl_port.data.conversation import Conversation, UnwritableError
from mindspeed_rl_port.data.examples import Tokenizer
from mindspeed_rl_port.data.messages import Message, needs_template
from mindspeed_rl_port.data.thinking import CLOSE, OPEN
from mindspeed_rl_port.data.tool_calls import with_arguments
from mindspeed_rl_port.errors import UserError

PLACEHOLDER = "\ue000\ue001"  # Private-use characters, which no template treats specially.
_TODAY = re.compile(r"""\bstrftime_now\s*\(\s*(["'])((?:(?!\1).)*)\1\s*\)""")
_THINK_TAG = re.compile(f"({OPEN}|{CLOSE})")
_QUESTION = {"role": "user", "content": "?"}
_LEAVES_OUT = "the chat template leaves out "
_OTHER_TEMPLATE = " Use a template that writes them."
EARLIER_REASONING = "the template leaves out the reasoning (reasoning_content or <think>) of an earlier turn."
LAST_REASONING = (
    f"{_LEAVES_OUT}the reasoning (reasoning_content or <think>) of the last reply, so it is not trained. "
    "Use a template that writes it. If the prompt opens the block, you can instead write the reply as "
    "'reasoning</think>answer'."
)


class PlainWriter:
    """Joins the contents, with EOS after each reply."""

    is_one_text = False  # a prompt and its single reply are tokenised apart, as MindSpeed-RL does it

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def adapted(self, conversation: Conversation) -> Conversation:
        """The conversation in the form that this writer takes."""
        for name in conversation.options:
            conversation.findings.append(f"'{name}' is left out. Unset prompt_type to use the chat template.")
        return conversation

    def write(self, conversation: Conversation, open_reply: bool) -> str:
        ending = {"assistant": self.closing(conversation)}
        return "".join(plain_content(each) + ending.get(each["role"], "") for each in conversation.messages)

    def closing(self, conversation: Conversation) -> str:
        """What usually follows the last reply."""
        return str(self._tokenizer.eos_token or "")

    def left_out(self, conversation: Conversation, text: str, open_reply: bool) -> list[str]:
        """Findings on the parts of the conversation that `text`, which `write` gave for it, lacks."""
        return []


class TemplateWriter(PlainWriter):
    """Learns what a template can write by trying it, since its source does not say."""

    is_one_text = True

    def __init__(self, tokenizer: Tokenizer, now: datetime) -> None:
        super().__init__(tokenizer)
        # A template that prints today's date gets one date written in. The tokenizer keeps its own.
        self._dated = cache(lambda template: with_date(template, now))
        self._closing, self._takes = cache(self._find_closing), cache(self._try_arguments)

    def adapted(self, conversation: Conversation) -> Conversation:
        template = self._template(conversation)
        for name in sorted(conversation.options.keys() - _words(template) - {"tools"}):
            conversation.findings.append(f"the chat template has no option '{name}', so it has no effect.")

        def adapt(message: Message) -> Message:
            forms = self._takes(template, True), self._takes(template, False)
            return message | {"tool_calls": [with_arguments(call, *forms) for call in message["tool_calls"]]}

        return conversation.of([adapt(m) if "tool_calls" in m else m for m in conversation.messages])

    def write(self, conversation: Conversation, open_reply: bool) -> str:
        template = self._template(conversation)
        return self._apply(template, conversation.messages, open_reply, **conversation.options)

    def closing(self, conversation: Conversation) -> str:
        return self._closing(self._template(conversation))

    def left_out(self, conversation: Conversation, text: str, open_reply: bool) -> list[str]:
        """It is written again with a number in each part, since a short part may be in the text by chance."""
        if not conversation.wants_findings:
            return []
        messages, options = conversation.messages, dict(conversation.options)
        if "tools" not in options and all(
            _is_plainly_in(text, *numbered) for numbered in enumerate(messages)
        ):
            return []
        findings: dict[str, str] = {}

        def mark(finding: str) -> str:
            findings[number := f"907182{len(findings):06}"] = finding
            return number

        marked = [_marked(each, index + 1 == len(messages), mark) for index, each in enumerate(messages)]
        if "tools" in options:
            missing = f"{_LEAVES_OUT}the schemas in 'tools'.{_OTHER_TEMPLATE}"
            options["tools"] = [_renamed(tool, mark(missing)) for tool in options["tools"]]
        probe = self.write(Conversation(marked, options), open_reply)
        return [finding for number, finding in findings.items() if number not in probe]

    def _template(self, conversation: Conversation) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                "the tokenizer has no chat template. Set prompt_type=empty to use the text as it is."
            )
        try:
            return str(self._tokenizer.get_chat_template(tools=conversation.options.get("tools")))
        except ValueError:
            raise UserError(
                "the tokenizer has several chat templates, but none is named default. Set prompt_type."
            ) from None

    def _apply(self, template: str, messages: list[Message], open_reply: bool, /, **options: Any) -> str:
        if (dated := self._dated(template)) != template:
            options["chat_template"] = dated
        # gpt-oss's template reads this name, which transformers 5.19 does not fill in for it.
        messages = [
            m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages
        ]
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=open_reply, **options
            )
        except Exception as error:  # A template may raise anything at a conversation that it dislikes.
            raise UnwritableError("the tokenizer's chat template refused the messages.", str(error)) from None
        return str(text)

    def _try(self, template: str, reply: Message) -> str:
        with suppress(UnwritableError):
            return self._apply(template, [_QUESTION, reply], False, chat_template=self._dated(template))
        return ""

    def _find_closing(self, template: str) -> str:
        return self._try(template, {"role": "assistant", "content": PLACEHOLDER}).rpartition(PLACEHOLDER)[2]

    def _try_arguments(self, template: str, as_text: bool) -> bool:
        """Whether a call's arguments come out right. R1 takes only text, and Qwen2.5 only objects."""
        text = '{"key":  "value"}'  # spaced as no template would space an object
        function = {"name": "name", "arguments": text if as_text else {"key": "value"}}
        call = {"id": "123456789", "type": "function", "function": function}
        written = self._try(template, {"role": "assistant", "content": "", "tool_calls": [call]})
        return text in written if as_text else bool(written)


def with_date(template: str, now: datetime) -> str:
    return _TODAY.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), template)


def plain_content(message: Message) -> str:
    if needs_template(message):
        raise UserError("tool_calls and reasoning_content need a chat template. Unset prompt_type.")
    return str(message["content"])


@cache
def _words(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", template))


def _is_plainly_in(text: str, index: int, message: Message) -> bool:
    is_usual = message["role"] in ("user", "assistant") or (message["role"], index) == ("system", 0)
    content = message["content"].strip()
    return is_usual and not needs_template(message) and CLOSE not in content and content in text


def _marked(message: Message, is_last: bool, mark: Callable[[str], str]) -> Message:
    """The message with a number in each part of its text, in its reasoning and in each call's name."""
    message, role = dict(message), message["role"]
    reasoning_lost = LAST_REASONING if is_last else EARLIER_REASONING
    text_lost = f"{_LEAVES_OUT}text of a message with the role {role}."
    parts = _THINK_TAG.split(message["content"]) if role == "assistant" else [message["content"]]
    for index in range(0, len(parts), 2):  # the tags lie between these
        if parts[index].strip():
            number = mark(reasoning_lost if parts[index + 1 : index + 2] == [CLOSE] else text_lost)
            # Qwen3's template tells a tool's result from a question by its closing tag, so that stays last.
            end = len(parts[index].removesuffix("</tool_response>"))
            parts[index] = parts[index][:end] + number + parts[index][end:]
            message["content"] = "".join(parts)
    if "reasoning_content" in message:
        message["reasoning_content"] = f"{message['reasoning_content']}{mark(reasoning_lost)}"
    if "tool_calls" in message:
        missing = f"{_LEAVES_OUT}a reply's tool_calls.{_OTHER_TEMPLATE}"
        message["tool_calls"] = [_renamed(call, mark(missing)) for call in message["tool_calls"]]
    return message


def _renamed(tool: dict[str, Any], number: str) -> dict[str, Any]:
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _renamed(tool["function"], number)}
    return tool | {"name": f"{tool.get('name')}{number}"}
