"""Named templates, in MindSpeed-RL's file format. A template is only text with `{{content}}` in it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict

from mindspeed_rl_port.data import thinking
from mindspeed_rl_port.data.chat import NO_QUESTION, ChatFormat
from mindspeed_rl_port.data.conversation import Conversation
from mindspeed_rl_port.data.examples import Demonstration, Ids, Pair, Tokenizer
from mindspeed_rl_port.data.messages import Message, split_prefill
from mindspeed_rl_port.data.thinking import CLOSE, NO_THOUGHT, OPEN
from mindspeed_rl_port.data.writers import EARLIER_REASONING, PlainWriter, plain_content
from mindspeed_rl_port.errors import UserError

CONTENT = "{{content}}"
THINKING_IS_OFF = (
    "a reply's reasoning (reasoning_content or <think>) is left out. To keep it, set enable_thinking=true."
)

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
    # These concern tool calls, which slots cannot write, or nothing at all.
    format_function: Any = None
    format_tools: Any = None
    force_system: Any = None

    @property
    def reasons(self) -> bool:
        return self.template_class == "ReasoningTemplate"


class SlotFormat(ChatFormat):
    """Each slot is tokenised on its own, as MindSpeed-RL does it."""

    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        super().__init__(tokenizer, PlainWriter(tokenizer))
        self._template = template
        self._options = {"enable_thinking"} if template.reasons else set()  # those that it reads

    def adapted(self, conversation: Conversation) -> Conversation:
        unread = {name: value for name, value in conversation.options.items() if name not in self._options}
        super().adapted(Conversation([], unread, conversation.findings))
        if not self._template.reasons:
            return conversation
        return conversation.of(list(map(_with_reasoning_inside, conversation.messages)))

    def demonstration(self, conversation: Conversation) -> Demonstration:
        conversation = conversation.through_last_reply()
        learned, parts, scored = conversation.learned_replies(), [], []
        for before, turn in self._turns(conversation):
            if turn is not None:
                parts += self._exchange(conversation, before, turn)
                scored += [False, turn in learned]
        if not len(parts[0]) or conversation.messages[0]["role"] == "assistant":
            raise UserError(NO_QUESTION)
        return Demonstration.of(np.concatenate(parts), np.repeat(scored, list(map(len, parts))))

    def pair(self, prompt: Conversation, chosen: Message, rejected: Message) -> Pair:
        history, prefill = split_prefill(prompt.messages)
        prompt.check_unmarked(chosen, rejected)
        text, ids = self.prompt(prompt)

        def reply_ids(reply: Message) -> Ids:
            if prefill and not prompt.as_released:
                return self._answer_ids("", self._continuing(prompt, text, plain_content(reply)), True)
            return self._exchange(prompt.of([*history, reply]), [text], len(history))[1]

        return Pair(ids, reply_ids(chosen), reply_ids(rejected))

    def _prompt_pieces(self, conversation: Conversation) -> list[str]:
        history, prefill = split_prefill(conversation.messages)
        asked, pieces = conversation.of([*history, prefill or {"role": "assistant", "content": ""}]), []
        for before, turn in self._turns(conversation.of(history)):
            pieces += before + ([] if turn is None else self._answer(self._earlier_reply(asked, turn)))
        content = plain_content(asked.messages[-1])
        if thinking.open_block("".join(pieces)) and not conversation.as_released:
            content = thinking.without_opening(content)
        return pieces + self._prefill_pieces(asked, content)

    def _prefill_pieces(self, conversation: Conversation, prefill: str) -> list[str]:
        has_own_block = thinking.opens(prefill) and not conversation.as_released
        return (
            [NO_THOUGHT, prefill] if self._skips_thinking(conversation) and not has_own_block else [prefill]
        )

    def _exchange(self, conversation: Conversation, before: list[str], turn: int) -> list[Ids]:
        """The ids that lead up to a reply, and its own. With thinking off, the empty block is given."""
        block, text = self._reply(conversation, turn)
        if self._skips_thinking(conversation):
            before, block = [*before, block], ""
        text = self._continuing(conversation, "".join(before), text)
        is_last = turn + 1 == len(conversation.messages)
        return [self._encoder.ids(*before), self._answer_ids(block, text, is_last)]

    def _reply(self, conversation: Conversation, turn: int) -> tuple[str, str]:
        """The empty think block, if this reply gets one, and its text."""
        text = plain_content(conversation.messages[turn])
        if self._skips_thinking(conversation):
            return NO_THOUGHT, _without_thought(conversation, text, THINKING_IS_OFF)
        return NO_THOUGHT if self._template.reasons and OPEN not in text and CLOSE not in text else "", text

    def _earlier_reply(self, conversation: Conversation, turn: int) -> str:
        """As a prompt's history has it."""
        text = plain_content(conversation.messages[turn])
        return _without_thought(conversation, text, EARLIER_REASONING) if self._template.reasons else text

    def _skips_thinking(self, conversation: Conversation) -> bool:
        return self._template.reasons and not conversation.options.get("enable_thinking")

    def _turns(self, conversation: Conversation) -> Iterator[tuple[list[str], int | None]]:
        """What comes before each reply, with that reply's place. Last comes what follows the last one."""
        template, messages = self._template, conversation.messages
        has_system = bool(messages) and messages[0]["role"] in ("system", "developer")
        system = self._system(conversation, plain_content(messages[0]) if has_system else "")
        opening = self._fill(template.format_system, system) if system else []
        pieces = self._fill(template.format_prefix)
        if template.template_class != "Llama2Template" and not template.name.startswith("llama2"):
            pieces, opening = pieces + opening, []  # Llama 2 has it inside the first question instead
        asked: list[Message] = []
        for turn, message in enumerate(messages[has_system:], has_system):
            if message["role"] == "assistant":
                yield pieces + self._questions(conversation.of(asked), "".join(opening)), turn
                pieces, opening, asked = self._fill(template.format_separator), [] if asked else opening, []
            elif message["role"] in ("user", "tool"):
                asked.append(message)
            else:
                raise UserError("a named template takes a system message only at the start. Move it there.")
        yield pieces + self._questions(conversation.of(asked), "".join(opening)), None

    def _system(self, conversation: Conversation, own: str) -> str:
        return own or self._template.default_system

    def _questions(self, asked: Conversation, system: str) -> list[str]:
        """The messages between two replies."""
        if len(asked.messages) > 1:
            asked.findings.append(
                "several messages stand between two replies. The named template writes each as if a reply "
                "came next. Unset prompt_type to use the chat template."
            )
        pieces = []
        for message in asked.messages:
            slots = (message["role"] == "tool" and self._template.format_observation) or None
            pieces += self._fill(slots or self._template.format_user, system + plain_content(message))
            system = ""
        return pieces

    def _answer_ids(self, block: str, text: str, is_last: bool) -> Ids:
        ids = self._encoder.ids(block, *self._answer(text))
        return (
            self._encoder.with_eos(ids) if (is_last and self._template.efficient_eos) or not len(ids) else ids
        )

    def _answer(self, text: str) -> list[str]:
        usual: list[Slot] = [CONTENT] if self._template.efficient_eos else [CONTENT, ("eos_token",)]
        return self._fill(self._template.format_assistant or usual, text)

    def _fill(self, slots: list[Slot], content: str = "") -> list[str]:
        def fill(slot: Slot) -> str:
            if isinstance(slot, str):
                return slot.replace(CONTENT, content)
            if isinstance(slot, dict):
                return slot.get("token", "")
            return getattr(self._tokenizer, slot[0]) or ""

        return list(map(fill, slots))


def _with_reasoning_inside(message: Message) -> Message:
    if not (thought := message.get("reasoning_content")):
        return message
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": f"{OPEN}\n{thought}\n{CLOSE}\n\n{message['content']}"}


def _without_thought(conversation: Conversation, text: str, finding: str) -> str:
    head, _, rest = text.partition(OPEN)
    thought, closed, tail = rest.partition(CLOSE)
    if closed and thought.strip():
        conversation.findings.append(finding)
    return (head + tail if closed else text).lstrip("\n")
