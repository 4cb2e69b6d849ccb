"""Named prompt templates, in MindSpeed-RL's file format. A template is only text with `{{content}}` in it."""

import os
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict

from mindspeed_rl_port.config.files import reading
from mindspeed_rl_port.config.schema.data import RowSettings
from mindspeed_rl_port.data.chat import ChatFormat, plain_content
from mindspeed_rl_port.data.examples import Demonstration, Ids, Tokenizer
from mindspeed_rl_port.data.json_rows import read_json
from mindspeed_rl_port.data.messages import Message
from mindspeed_rl_port.errors import UserError

CONTENT = "{{content}}"
_USUAL_FILE = "configs/model/templates.json"  # where MindSpeed-RL keeps the ones that are built in here
_NO_THOUGHT = "<think>\n\n</think>\n\n"

Slot = str | tuple[Literal["bos_token", "eos_token"]] | dict[Literal["token"], str]
Slots = Annotated[list[Slot], BeforeValidator(lambda v: v.get("slots") or [] if isinstance(v, dict) else v)]
JoinedText = Annotated[str, BeforeValidator(lambda v: "".join(map(str, v)) if isinstance(v, list) else v)]


class Template(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = ""
    format_prefix: Slots = []
    format_system: Slots = [CONTENT]
    format_user: Slots = [CONTENT]
    format_assistant: Slots = []  # unset: the content, then EOS
    format_observation: Slots = []  # unset: as a user's message
    format_separator: Slots = []
    default_system: JoinedText = ""
    stop_words: list[str] = []
    replace_eos: bool = False  # with the first stop word
    efficient_eos: bool = False  # only the last reply ends with EOS
    template_class: Literal["Template", "Llama2Template", "ReasoningTemplate"] = "Template"
    # These concern tool calls, which are refused, or nothing at all.
    format_function: Any = None
    format_tools: Any = None
    force_system: Any = None


def _chatml(before_question: str = "", **changes: Any) -> Template:
    turn, reply = "<|im_start|>{}\n{}<|im_end|>\n".format, "<|im_start|>assistant\n"
    settings: dict[str, Any] = {
        "format_system": [turn("system", CONTENT)],
        "format_user": [turn("user", before_question + CONTENT) + reply],
        "format_observation": [turn("tool", CONTENT) + reply],
        "format_separator": ["\n"],
        "default_system": "You are a helpful assistant.",
    }
    return Template(**settings | changes, stop_words=["<|im_end|>"], replace_eos=True)


# The wording is that of the Qwen models' and DeepSeek-R1-Zero's published prompts, and must not change.
BUILT_IN = {
    "qwen": _chatml(),
    "qwen_math_r1": _chatml(
        default_system="Please reason step by step, and put your final answer within \\boxed{}."
    ),
    "qwen_r1": _chatml(
        "A conversation between User and Assistant. The user asks a question, and the Assistant solves it. "
        "The assistant first thinks about the reasoning process in the mind and then provides the user with "
        "the answer. The reasoning process and answer are enclosed within <think> </think> and <answer> "
        "</answer> tags, respectively, i.e., <think> reasoning process here </think><answer> answer here "
        "</answer>. Put your final answer within \\boxed{}.\n"
    ),
    "qwen3": _chatml(
        default_system="",
        format_assistant=[CONTENT + "<|im_end|>\n"],
        format_observation=[
            f"<|im_start|>user\n<tool_response>\n{CONTENT}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
        ],
        format_separator=[],
        template_class="ReasoningTemplate",
    ),
}


def prompt_format(tokenizer: Tokenizer, settings: RowSettings, now: datetime) -> ChatFormat:
    """A template with `replace_eos` changes the tokenizer's EOS, so that sampling and export follow it."""
    name, thinking = settings.prompt_type, settings.enable_thinking
    if name is None:
        return ChatFormat(tokenizer, True, thinking, now)
    template = None if name == "empty" else _find(name, settings.prompt_type_path)
    if thinking and not (template and template.template_class == "ReasoningTemplate"):
        raise UserError(f"prompt_type={name} has no thinking mode. Use qwen3, or remove enable_thinking.")
    if template is None:
        return ChatFormat(tokenizer, False)
    if template.replace_eos:
        if not template.stop_words or template.stop_words[0] not in tokenizer.get_vocab():
            raise UserError(
                f"prompt_type={name} ends a reply with {template.stop_words[:1]}, which is no token of this "
                "tokenizer. Choose a template for this model, or unset prompt_type to use its own."
            )
        tokenizer.eos_token = template.stop_words[0]
    return TemplateFormat(tokenizer, template, bool(thinking))


def _find(name: str, location: str | None) -> Template:
    """The user's file first, then ours."""
    path = Path(os.path.expanduser(location or ""))
    if name in BUILT_IN and (not location or (path == Path(_USUAL_FILE) and not path.exists())):
        return BUILT_IN[name]
    try:
        entries = {str(e.get("name")): e for _, e in read_json(path, lambda _: None) if isinstance(e, dict)}
    except (OSError, EOFError) as error:
        raise UserError(f"Cannot read prompt_type_path: {error}") from None
    if name not in entries and name not in BUILT_IN:
        raise UserError(f"{path} has no template '{name}'. It has {', '.join(entries) or 'none'}.")
    with reading(f"{path}, template '{name}'"):
        template = Template.model_validate(entries[name]) if name in entries else BUILT_IN[name]
    for key in ("format_system", "format_user", "format_assistant", "format_observation"):
        slots = getattr(template, key)
        if (slots or key in ("format_system", "format_user")) and CONTENT not in str(slots):
            raise UserError(f"{path}, template '{name}': {key} has no {CONTENT}, so the text would be lost.")
    return template


class TemplateFormat(ChatFormat):
    """Each slot is tokenised on its own, as MindSpeed-RL does it."""

    def __init__(self, tokenizer: Tokenizer, template: Template, thinking: bool) -> None:
        super().__init__(tokenizer, False)
        self._template = template
        self._reasons = template.template_class == "ReasoningTemplate"
        self._opening = [_NO_THOUGHT] if self._reasons and not thinking else []  # the prompt's end

    def _prompt_pieces(self, messages: list[Message], prefill: str) -> list[str]:
        pieces = []
        for before, reply in self._turns(messages):
            pieces += before + (self._answer(self._without_thought(reply["content"])) if reply else [])
        return [*pieces, *self._opening, prefill]

    def reply(self, message: Message, is_last: bool = True) -> Ids:
        text, thought = plain_content(message), []
        if self._opening:
            text = self._without_thought(text)
        elif self._reasons and not re.search("</?think>", text):
            thought = [_NO_THOUGHT]
        ids = self._ids(thought + self._answer(text))
        needs_eos = (is_last and self._template.efficient_eos) or not len(ids)
        return np.append(ids, np.int32(self._eos_id())) if needs_eos else ids

    def demonstration(self, messages: list[Message]) -> Demonstration:
        turns = [(before, reply) for before, reply in self._turns(messages) if reply]
        parts = []
        for number, (before, reply) in enumerate(turns, 1):
            parts += [self._ids(before + self._opening), self.reply(reply, number == len(turns))]
        if not len(parts[0]) or messages[0]["role"] == "assistant":
            raise UserError("the first reply has no text before it. Start with a user or system message.")
        scored = [np.full(len(part), index % 2 == 0) for index, part in enumerate(parts[1:])]
        return Demonstration(parts[0], np.concatenate(parts[1:]), np.concatenate(scored))

    def _turns(self, messages: list[Message]) -> Iterator[tuple[list[str], Message | None]]:
        """What comes before each reply, with that reply. Last comes what follows the last one."""
        template = self._template
        has_system = bool(messages) and messages[0]["role"] in ("system", "developer")
        system = (plain_content(messages[0]) if has_system else "") or template.default_system
        opening = self._fill(template.format_system, system) if system else []
        pieces = self._fill(template.format_prefix)
        if template.template_class != "Llama2Template" and not template.name.startswith("llama2"):
            pieces, opening = pieces + opening, []  # Llama 2 has it inside the first question instead
        for message in messages[has_system:]:
            content, role = plain_content(message), message["role"]
            if role == "assistant":
                yield pieces, message
                pieces = self._fill(template.format_separator)
            elif role in ("user", "tool"):
                slots = (role == "tool" and template.format_observation) or template.format_user
                pieces, opening = pieces + self._fill(slots, "".join(opening) + content), []
            else:
                raise UserError("a named template takes a system message only at the start. Move it there.")
        yield pieces, None

    def _answer(self, text: str) -> list[str]:
        usual: list[Slot] = [CONTENT] if self._template.efficient_eos else [CONTENT, ("eos_token",)]
        return self._fill(self._template.format_assistant or usual, text)

    def _without_thought(self, text: str) -> str:
        if not self._reasons:
            return text
        head, _, rest = text.partition("<think>")
        _, closed, tail = rest.partition("</think>")
        return (head + tail if closed else text).lstrip("\n")

    def _fill(self, slots: list[Slot], content: str = "") -> list[str]:
        def fill(slot: Slot) -> str:
            if isinstance(slot, str):
                return slot.replace(CONTENT, content)
            if isinstance(slot, dict):
                return slot.get("token", "")
            return getattr(self._tokenizer, slot[0]) or ""

        return list(map(fill, slots))
