"""One episode's conversations: from messages to exact ids, and from sampled ids to a message."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

from mindspeed_rl_port.agents.calls import Parsed
from mindspeed_rl_port.agents.template import QUESTION, Template
from mindspeed_rl_port.agents.transcripts import BREAK, EMPTY, Transcript
from mindspeed_rl_port.data import thinking
from mindspeed_rl_port.data.encoder import shared_length
from mindspeed_rl_port.data.examples import Ids, Prompt
from mindspeed_rl_port.data.messages import Message, read_messages, split_prefill, with_standard_keys
from mindspeed_rl_port.data.replies import sampled_text
from mindspeed_rl_port.data.tool_calls import schemas_in, with_arguments
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rollout.turns import Turn

__all__ = ["Context", "Dialogue", "Reply", "Template"]


@dataclass(frozen=True, eq=False)
class Context:
    transcript: Transcript
    prefill: Message | None  # the start of the reply, if the messages ended with one
    may_call: bool  # otherwise what looks like a call is text, as on any server
    schemas: Sequence[dict[str, Any]] = ()  # of the tools on offer

    @property
    def ids(self) -> Ids:
        return self.transcript.ids


@dataclass(frozen=True)
class Reply:
    message: Message  # the whole reply, with its prefill
    malformed: list[str]  # for each call that could not be read: why, in words for the model
    text: str  # as verifiers get it


class Dialogue:
    def __init__(self, template: Template, prompt: Prompt) -> None:
        self._template, self._prompt, self._transcriber = template, prompt, template.transcriber
        self._options = template.options | dict(prompt.options)
        self._own_tools = self._options.pop("tools", [])
        self._start = self._transcriber.extended(EMPTY, prompt.text, prompt.ids.tolist())
        self._earlier = [self._start]
        self._prefills: list[Message] = []

    @property
    def opening(self) -> list[Message]:
        return deepcopy(list(self._prompt.messages))

    def context(self, messages: Sequence[Any], tools: Sequence[Any] | None = None) -> Context:
        """With `tools` unset, the row's own are offered."""
        try:
            read, schemas = self._read(messages), self._schemas(tools)
        except RecursionError:
            raise UserError("The messages or the tools are nested too deeply.") from None
        history, prefill = split_prefill(read)
        if prefill and "tool_calls" in prefill:
            raise UserError(
                "The last message calls a tool. Add a message with the role 'tool' for each call."
            )
        if prefill:
            self._prefills.append(prefill)
        opening = list(self._prompt.messages)
        if opening:
            follows_row = schemas == self._own_tools and history[: len(self._asked)] == self._asked
        else:  # The row is written already, and describes its tools itself.
            follows_row = not read or read[0]["role"] == "assistant"
        if follows_row and read == opening:
            transcript = self._start
        elif not read:
            raise UserError("The messages are empty. Give at least one.")
        else:
            pieces = self._after_row(read) if follows_row else self._write(read, schemas)
            transcript = self._transcriber.transcribe(pieces, self._earlier)
        if not len(transcript.ids):
            raise UserError("The messages give no tokens. Give some text.")
        return Context(transcript, prefill, bool(schemas) or (follows_row and not opening), schemas)

    def reply(self, context: Context, turn: Turn) -> Reply:
        """Also remembers the turn, so that later contexts keep its ids."""
        template, transcriber, ids = self._template, self._transcriber, turn.ids.tolist()
        ending = [ids.pop()] if ids[-1] in template.stop_ids else []
        sampled = sampled_text(template.tokenizer, ids)
        said = transcriber.extended(context.transcript, transcriber.as_plain(sampled, is_reply=True), ids)
        self._earlier.append(transcriber.extended(said, str(template.tokenizer.decode(ending)), ending))

        asked, prefill = context.transcript.text, context.prefill or {"content": ""}
        block = thinking.open_block(asked, prefill["content"])
        # Some templates trim the end of a message.
        begun = prefill["content"] if asked.endswith(prefill["content"]) else prefill["content"].rstrip()
        whole = (begun if begun.endswith(block) else block).replace(BREAK, "") + sampled
        syntax = template.syntax if context.may_call else None
        parsed = syntax.parse(whole, context.schemas) if syntax else Parsed(whole, [], [])
        message = {"role": "assistant", "content": parsed.content}
        if "reasoning_content" in prefill:
            message["reasoning_content"] = prefill["reasoning_content"].replace(BREAK, "")
        if template.takes_reasoning:  # Any other would drop the key, so there it stays in the content.
            message |= _reasoning_apart(parsed.content)
        digest = hashlib.sha256(self._earlier[-1].ids.tobytes()).hexdigest()[:16]
        calls = [
            {"id": f"call_{digest}_{index}", "type": "function", "function": function}
            for index, function in enumerate(parsed.functions)
        ]
        text = block.replace(BREAK, "") + sampled
        return Reply(message | ({"tool_calls": calls} if calls else {}), parsed.malformed, text)

    def _read(self, messages: Sequence[Any]) -> list[Message]:
        """As the template takes them. A reply holds its prefill, so it takes that message's place."""
        if not isinstance(messages, list | tuple):
            raise UserError(f"The messages must be a list, but are {messages!r:.60}.")
        filled = list(map(_with_content, messages))
        read = [self._as_text(with_standard_keys(m)) for m in filled and read_messages(filled, "messages")]
        return [
            message
            for message, following in zip_longest(read, read[1:])
            if not (following and following["role"] == "assistant" and message in self._prefills)
        ]

    def _as_text(self, message: Message) -> Message:
        """Only what the row itself holds may have control tokens, as it has in a run without an agent."""
        if message in self._prompt.messages:
            return message
        role = "system" if message["role"] == "developer" else message["role"]  # which templates pass over
        if "tool_calls" in message:  # so that the way in which a client writes JSON changes no token
            message = message | {
                "tool_calls": [with_arguments(c, False, True) for c in message["tool_calls"]]
            }
        plain = self._transcriber.as_plain(message | {"role": role}, role == "assistant")
        for own in (own["content"] for own in self._prompt.messages if own["role"] == role != "tool"):
            if message["content"].startswith(own):  # an agent may add to the row's text
                broken = self._transcriber.as_plain(own, role == "assistant")
                if plain["content"].startswith(broken):
                    return dict(plain, content=own + plain["content"][len(broken) :])
        return dict(plain)

    def _schemas(self, tools: Sequence[Any] | None) -> list[dict[str, Any]]:
        if tools is None or tools == self._own_tools:
            return list(self._own_tools)
        schemas = schemas_in(self._transcriber.as_plain(tools))
        functions = [schema.get("function", schema) for schema in schemas or ()]
        if schemas is None or not all(isinstance(f, dict) and f.get("name") for f in functions):
            raise UserError(f"The tools must be a list of JSON schemas, each with a name: {tools!r:.80}.")
        return schemas

    def _write(self, messages: list[Message], schemas: list[dict[str, Any]]) -> list[str]:
        return self._template.write(messages, self._options | ({"tools": schemas} if schemas else {}))

    @cached_property
    def _asked(self) -> list[Message]:
        return split_prefill(self._prompt.messages)[0]

    @cached_property
    def _written_opening(self) -> str:
        messages = list(self._prompt.messages)
        return "".join(self._write(messages, self._own_tools) if messages else self._write([QUESTION], []))

    def _after_row(self, messages: list[Message]) -> list[str]:
        """A preprocessed, built-in or shortened prompt is not what the template writes, and is kept."""
        prompt, opening = self._prompt, self._written_opening
        if prompt.messages:
            pieces = self._write(messages, self._own_tools)
        else:
            pieces = self._write([QUESTION, *messages], [])
        if opening == prompt.text:
            return pieces
        text = "".join(pieces)
        common = self._transcriber.encoder.token_start(text, shared_length(opening, text))
        # The opening may end with a think block that the template leaves out of an earlier reply.
        return [prompt.text.removesuffix(opening[common:]) + text[common:]]


def _with_content(message: Any) -> Any:
    """Clients give an empty reply or result no content."""
    is_empty = isinstance(message, dict) and message.get("content") is None
    return message | {"content": ""} if is_empty and message.get("role") in ("assistant", "tool") else message


def _reasoning_apart(reply: str) -> Message:
    """A block that was never closed is all reasoning."""
    if not thinking.opens(reply) and not thinking.begins_inside(reply):
        return {}
    thought, _, answer = thinking.without_opening(reply).partition(thinking.CLOSE)
    thought = thought.strip("\n")
    return {"content": answer.lstrip("\n")} | ({"reasoning_content": thought} if thought else {})
