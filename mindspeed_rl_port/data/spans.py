"""Finds where each reply lies in the text that a writer gives for a whole conversation."""

from dataclasses import dataclass, replace

from mindspeed_rl_port.data.conversation import Conversation, UnwritableError
from mindspeed_rl_port.data.encoder import Encoder, shared_length
from mindspeed_rl_port.data.writers import PLACEHOLDER, PlainWriter


@dataclass(frozen=True)
class Span:
    """A reply's characters, without the token that ends its turn."""

    start: int
    stop: int

    def of(self, text: str) -> str:
        return text[self.start : self.stop]


@dataclass(frozen=True)
class ReplyFinder:
    writer: PlainWriter
    encoder: Encoder

    def opening(self, conversation: Conversation, turn: int) -> str:
        """The prompt that asks for the reply at `turn`."""
        earlier = conversation.of(conversation.messages[:turn])
        return self.writer.write(earlier, open_reply=True) if turn else ""

    def span(self, conversation: Conversation, turn: int, text: str, opening: str) -> Span:
        """What the template adds after `opening`, such as an empty think block, is the model's."""
        follows_opening = bool(turn) and text.startswith(opening)
        if follows_opening and turn + 1 == len(conversation.messages):
            closing = self.writer.closing(conversation)
            if closing and text.endswith(closing):  # the usual case, which needs no more writing
                return Span(len(opening), len(text) - len(closing))
        span = self.probed_span(conversation, turn, text)
        return replace(span, start=len(opening)) if follows_opening else span

    def probed_span(self, conversation: Conversation, turn: int, text: str) -> Span:
        """The whole is written again, with only this reply replaced.

        Writing turn by turn would not do: a template may write a turn differently once others follow it.
        """
        messages, stand_in = conversation.messages, {"role": "assistant", "content": PLACEHOLDER}
        probe = conversation.of([*messages[:turn], stand_in, *messages[turn + 1 :]])
        head, found, tail = self.writer.write(probe, open_reply=False).rpartition(PLACEHOLDER)
        start = self.encoder.token_start(text, shared_length(head, text))
        if found and text.endswith(tail):
            return Span(start, len(text) - len(tail))
        # A call may end with a token of its own, as in Llama 3.1, or change how later calls begin, as in R1.
        so_far = self.writer.write(conversation.of(messages[: turn + 1]), open_reply=False)
        ending = self.encoder.last_added_token(so_far)
        if not found or not ending or ending not in text[start:]:
            raise UnwritableError("a reply cannot be found in the chat template's text. Use another one.")
        return Span(start, text.index(ending, start))
