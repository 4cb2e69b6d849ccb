"""Turns conversations into token ids, through the tokenizer's chat template or as plain text."""

import json
import re
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from mindspeed_rl_port.data.examples import Demonstration, Ids, Tokenizer
from mindspeed_rl_port.data.messages import Message
from mindspeed_rl_port.errors import UserError

_PLACEHOLDER = "\ue000\ue001"  # Private-use characters, which no template treats specially.
_TODAY = re.compile(r"""\bstrftime_now\s*\(\s*(["'])((?:(?!\1).)*)\1\s*\)""")


class ChatFormat:
    """How conversations are written. Without `templated`, contents are joined, with EOS after each reply."""

    def __init__(
        self, tokenizer: Tokenizer, templated: bool, thinking: bool | None = None, now: datetime | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._templated = templated
        self._options: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        self._now = now or datetime.now()
        self._added_ids = set(tokenizer.added_tokens_decoder)

    def prompt(self, messages: list[Message]) -> tuple[str, Ids]:
        """The text and ids that the model continues. A final assistant message is its reply's start."""
        if messages[-1]["role"] == "assistant":
            pieces = self._prompt_pieces(messages[:-1], messages[-1]["content"])
        else:
            pieces = self._prompt_pieces(messages, "")
        if not len(ids := self._ids(pieces)):
            raise UserError("the prompt has no tokens. Fill it in or remove the row.")
        return "".join(pieces), ids

    def reply(self, message: Message) -> Ids:
        """A single answer, tokenised on its own and ended with EOS."""
        if _needs_template(message):
            raise UserError(
                "a reply with tool_calls or reasoning_content must be written out in its content."
            )
        return np.append(self._ids([message["content"]]), np.int32(self._eos_id()))

    def demonstration(self, messages: list[Message]) -> Demonstration:
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        messages = messages[: turns[-1] + 1]
        if len(turns) == 1 and not _needs_template(messages[-1]):
            if len(messages) == 1:
                raise UserError("the reply has no message before it. Add the question.")
            response, (_, prompt) = self.reply(messages[-1]), self.prompt(messages[:-1])
            return Demonstration(prompt, response, np.ones(len(response), dtype=np.bool_))
        ids, scored = self._scored_ids(messages, turns)
        if scored[0]:
            raise UserError("the first reply has no text before it. Start with a user or system message.")
        return Demonstration.of(np.array(ids, np.int32), np.array(scored))

    def _prompt_pieces(self, messages: list[Message], prefill: str) -> list[str]:
        return [self._render(messages, open_reply=True) + prefill]

    def _scored_ids(self, messages: list[Message], turns: list[int]) -> tuple[list[int], list[bool]]:
        """The whole conversation's ids, and which are an assistant's, its end-of-turn tokens included."""
        text = self._render(messages, open_reply=False)
        encoding = self._encode(text, return_offsets_mapping=True)
        ids, offsets = encoding["input_ids"], np.array(encoding["offset_mapping"]).reshape(-1, 2)
        scored = [False] * len(ids)
        for turn in turns:
            start, stop = self._reply_span(messages, turn, text)
            first = int(np.searchsorted(offsets[:, 1], start, side="right"))
            end = after = int(np.searchsorted(offsets[:, 0], stop))
            while after < len(ids) and not text[slice(*offsets[after])].strip():
                after += 1
            if after < len(ids) and ids[after] in self._added_ids:
                end = after + 1
            elif turn == turns[-1]:  # With no end-of-turn token, the model must still learn to stop.
                ids, scored, end = [*ids[:end], self._eos_id()], [*scored[:end], True], end + 1
            scored[first:end] = [True] * (end - first)
        return ids, scored

    def _reply_span(self, messages: list[Message], turn: int, text: str) -> tuple[int, int]:
        """Where a reply lies in the whole conversation's text.

        Rendering turn by turn would not do: a template may write a turn differently once others
        follow it. So the whole is rendered again with only this reply replaced.
        """
        stand_in = {"role": "assistant", "content": _PLACEHOLDER}
        probe = self._render([*messages[:turn], stand_in, *messages[turn + 1 :]], open_reply=False)
        head, found, tail = probe.rpartition(_PLACEHOLDER)
        if not found or not text.endswith(tail):
            raise UserError(
                f"cannot find message {turn + 1} in the chat template's text. Use another template."
            )
        start = sum(takewhile(bool, map(str.__eq__, head, text)))  # the length of what they share
        # What the template adds after the generation prompt, such as an empty think block, is the model's.
        if turn and text.startswith(opening := self._render(messages[:turn], open_reply=True)):
            start = min(start, len(opening))
        return start, len(text) - len(tail)

    def _render(self, messages: list[Message], open_reply: bool) -> str:
        if not self._templated:
            ending = {"assistant": str(self._tokenizer.eos_token or "")}
            return "".join(plain_content(message) + ending.get(message["role"], "") for message in messages)
        if not self._tokenizer.chat_template:
            raise UserError(
                "the tokenizer has no chat template. Set prompt_type=empty to use the text as it is."
            )
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=open_reply, **self._options, **self._dated
            )
        except Exception as error:  # A template may raise anything at a conversation that it dislikes.
            raise UserError(f"the tokenizer's chat template refused these messages: {error}") from None
        return str(text)

    @cached_property
    def _dated(self) -> dict[str, Any]:
        """A template that prints today's date gets one date written in. The tokenizer keeps its own."""
        template = self._tokenizer.get_chat_template()
        return {} if (dated := with_date(template, self._now)) == template else {"chat_template": dated}

    def _ids(self, pieces: list[str]) -> Ids:
        """Each piece is tokenised on its own."""
        return np.array([i for piece in pieces if piece for i in self._encode(piece)["input_ids"]], np.int32)

    def _encode(self, text: str, **options: Any) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"the text holds half a character, {text[error.start]!r}. Remove it.") from None
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)

    def _eos_id(self) -> int:
        eos = self._tokenizer.eos_token_id
        if not isinstance(eos, int):
            raise UserError("the tokenizer has no EOS token to end an answer. Set eos_token in its config.")
        return eos


def with_date(template: str, now: datetime) -> str:
    return _TODAY.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), template)


def plain_content(message: Message) -> str:
    if _needs_template(message):
        raise UserError("tool_calls and reasoning_content need a chat template. Unset prompt_type.")
    return str(message["content"])


def _needs_template(message: Message) -> bool:
    return bool(message.get("tool_calls") or message.get("reasoning_content"))
