"""Turns conversations into examples: the text that a writer gives, with the loss on the assistant's part."""

from dataclasses import replace

import numpy as np

from mindspeed_rl_port.data import thinking
from mindspeed_rl_port.data.conversation import Conversation, UnwritableError
from mindspeed_rl_port.data.encoder import Encoder, shared_length
from mindspeed_rl_port.data.examples import Demonstration, Ids, Pair, Tokenizer
from mindspeed_rl_port.data.messages import Message, has_text, needs_template, split_prefill
from mindspeed_rl_port.data.spans import ReplyFinder, Span
from mindspeed_rl_port.data.writers import LAST_REASONING, PLACEHOLDER, PlainWriter
from mindspeed_rl_port.errors import UserError

NO_QUESTION = "the first reply has no text before it. Start with a user or system message."
_NEVER_CLOSED = "a think block is opened, but the reply never closes it with </think>."


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, writer: PlainWriter) -> None:
        self._tokenizer, self._writer, self._encoder = tokenizer, writer, Encoder(tokenizer)
        self._finder = ReplyFinder(writer, self._encoder)

    def adapted(self, conversation: Conversation) -> Conversation:
        """The conversation as the template gets it. The methods below take it in this form."""
        return self._writer.adapted(conversation)

    def prompt(self, conversation: Conversation) -> tuple[str, Ids]:
        """The text and ids that the model continues. A final assistant message is its reply's start."""
        pieces = self._prompt_pieces(conversation)
        if not len(ids := self._encoder.ids(*pieces)):
            raise UserError("the prompt has no tokens. Fill it in or remove the row.")
        return "".join(pieces), ids

    def prompt_pieces(self, conversation: Conversation) -> list[str]:
        """A prompt's text, in the pieces that are tokenised apart. It spares the search for findings."""
        return self._prompt_pieces(self.adapted(replace(conversation, wants_findings=False)))

    def demonstration(self, conversation: Conversation) -> Demonstration:
        conversation = conversation.through_last_reply()
        if len(conversation.messages) == 1:
            raise UserError("the reply has no message before it. Add the question.")
        text, spans = self._written(conversation, conversation.learned_replies())
        if len(conversation.replies) == 1 and not needs_template(conversation.messages[-1]):
            prompt, response = self._prompt_ids(text, spans[0].start), self._reply_ids(text, spans[0])
            return Demonstration(prompt, response, np.ones(len(response), np.bool_))
        endings = [self._encoder.added_token_at(text, span.stop) for span in spans]
        places = [(s.start, end.end() if end else s.stop) for s, end in zip(spans, endings, strict=True)]
        ids, replies = self._encoder.ids_within(text[: places[-1][1]], places)
        scored = np.zeros(len(ids), np.bool_)
        scored[np.r_[tuple(replies)]] = True
        if not endings[-1]:  # With no end-of-turn token, the model must still learn to stop.
            ids, scored = self._encoder.with_eos(ids), np.append(scored, True)
        if scored[0]:
            raise UserError(NO_QUESTION)
        return Demonstration.of(ids, scored)

    def pair(self, prompt: Conversation, chosen: Message, rejected: Message) -> Pair:
        history, prefill = split_prefill(prompt.messages)
        written = []
        prompt.check_unmarked(chosen, rejected)
        for reply in (chosen, rejected):
            if prefill:
                reply = prefill | reply | {"content": prefill["content"] + reply["content"]}
            text, [span] = self._written(prompt.of([*history, reply]), [len(history)])
            written.append((text, span))
        texts = [text for text, _ in written]
        if texts[0] == texts[1] and chosen != rejected:
            raise UnwritableError("chosen and rejected differ only in what the template leaves out.")
        start = min(shared_length(*texts), *(span.start for _, span in written))
        if prefill:
            [begun] = self._prompt_pieces(prompt)
            start = len(begun) if all(text.startswith(begun) for text in texts) else start
        better, worse = (self._reply_ids(text, replace(span, start=start)) for text, span in written)
        return Pair(self._prompt_ids(texts[0], start), better, worse)

    def _prompt_ids(self, text: str, start: int) -> Ids:
        if not len(ids := self._encoder.ids(text[:start])):
            raise UserError(NO_QUESTION)
        return ids

    def _reply_ids(self, text: str, span: Span) -> Ids:
        """With the template's end-of-turn token, or else with EOS."""
        ending = self._encoder.added_token_at(text, span.stop)
        reply = text[span.start : ending.start(1) if ending else span.stop]
        context = text[: span.start] if self._writer.is_one_text else ""
        last = self._encoder.added_ids[ending[1]] if ending else self._encoder.eos_id()
        return np.append(self._encoder.ids_after(context, reply), np.int32(last))

    def _prompt_pieces(self, conversation: Conversation) -> list[str]:
        history, prefill = split_prefill(conversation.messages)
        asked, findings = conversation.of(history), conversation.findings
        opening = self._writer.write(asked, open_reply=True)
        if prefill and prefill.get("tool_calls"):
            findings.append("the prompt ends with a prefilled reply, whose tool_calls are left out.")
        if prefill and has_text(prefill) and not _continues_thought(opening, prefill):
            return [self._prefilled(conversation, opening)]
        findings += self._writer.left_out(asked, opening, open_reply=True)
        content = prefill["content"] if prefill else ""
        if thinking.opens(content) and opening.endswith(thinking.NO_THOUGHT):
            findings.append("a prefilled <think> takes the place of the template's empty think block.")
            opening = opening.removesuffix(thinking.NO_THOUGHT)
        return [opening + (thinking.without_opening(content) if thinking.open_block(opening) else content)]

    def _prefilled(self, conversation: Conversation, opening: str) -> str:
        """As transformers' continue_final_message, which refuses a message that the template rewrites."""
        *history, prefill = conversation.messages
        # The space shows whether the template trims the end of a message.
        begun = conversation.of([*history, prefill | {"content": f"{prefill['content']}{PLACEHOLDER} "}])
        text = self._writer.write(begun, open_reply=False)
        head, found, tail = text.rpartition(PLACEHOLDER)
        if not found:
            raise UnwritableError("the chat template leaves out the prefilled reply.")
        conversation.findings.extend(self._writer.left_out(begun, text, open_reply=False))
        _note_other_opening(conversation, opening, head)
        return head if tail.startswith(" ") else head.rstrip()

    def _written(self, conversation: Conversation, turns: list[int]) -> tuple[str, list[Span]]:
        """The text of a conversation that ends with a reply, and where the replies at `turns` lie in it."""
        messages, findings = conversation.messages, conversation.findings
        text = self._writer.write(conversation, open_reply=False)
        left_out, spans = self._writer.left_out(conversation, text, open_reply=False), []
        for turn in turns:
            opening = self._finder.opening(conversation, turn)
            span = self._finder.span(conversation, turn, text, opening)
            if turn + 1 == len(messages):
                lacks_opening = opening.startswith(text[: span.start]) and not text.startswith(opening)
                if lacks_opening and _is_rest_of_reply(opening, messages[turn]):
                    # As the template has it, the reply would lose its reasoning or close no open block.
                    left_out = [finding for finding in left_out if finding != LAST_REASONING]
                    text, span = _with_reply(text, span, opening, messages[turn]["content"])
                _note_other_opening(conversation, opening, text)
                prompt = text[: span.start]
                reply = self._continuing(conversation, prompt, span.of(text))
                text, span = _with_reply(text, span, prompt, reply)
            elif _never_closes("", span.of(text)):
                findings.append(_NEVER_CLOSED)
            if has_text(messages[turn]) and not span.of(text).strip():
                findings.append("a reply of which the template writes nothing carries no loss.")
            else:
                spans.append(span)
        findings += left_out
        if not spans:
            raise UnwritableError(
                "the chat template writes nothing of the reply, which has only tool_calls or reasoning."
            )
        rest = text[spans[-1].stop :].strip()
        if rest and rest != self._tokenizer.eos_token and not self._encoder.added_token_at(rest, 0):
            findings.append(
                "the template ends a reply with text that is no token. EOS ends the last instead."
            )
        return text, spans

    def _continuing(self, conversation: Conversation, prompt: str, reply: str) -> str:
        """The reply, without a second <think> if its prompt has opened the block."""
        block = thinking.open_block(prompt)
        if _never_closes(block, reply):
            conversation.findings.append(_NEVER_CLOSED)
        if block and thinking.opens(reply) and not conversation.as_released:
            conversation.findings.append("the reply's <think> is left out, since the prompt opens the block.")
            return thinking.without_opening(reply)
        return reply


def _never_closes(open_block: str, reply: str) -> bool:
    return thinking.opens(open_block + reply) and thinking.is_open(open_block + reply)


def _is_rest_of_reply(opening: str, message: Message) -> bool:
    """Whether it is what a model writes after a prompt that opens the think block."""
    is_inside = thinking.begins_inside(message["content"]) and not needs_template(message)
    return is_inside and bool(thinking.open_block(opening))


def _continues_thought(opening: str, prefill: Message) -> bool:
    """A template would take such a prefill for a finished answer, and put a think block of its own first."""
    content = prefill["content"]
    return (thinking.opens(content) and thinking.is_open(content)) or _is_rest_of_reply(opening, prefill)


def _with_reply(text: str, span: Span, prompt: str, reply: str) -> tuple[str, Span]:
    return prompt + reply + text[span.stop :], Span(len(prompt), len(prompt) + len(reply))


def _note_other_opening(conversation: Conversation, opening: str, text: str) -> None:
    if thinking.open_block(opening) and not text.startswith(opening.rstrip()):
        conversation.findings.append(
            "the chat template writes the last reply without the <think> with which it ends a prompt. "
            "The text follows the template, so it has no open block."
        )
