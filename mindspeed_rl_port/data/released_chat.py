"""The tokens that the first release made of a conversation.

A run resumes only on the examples that it began with, so the runs of that release keep these.
"""

import numpy as np

from mindspeed_rl_port.data.chat import ChatFormat
from mindspeed_rl_port.data.conversation import Conversation
from mindspeed_rl_port.data.examples import Demonstration, Ids, Pair
from mindspeed_rl_port.data.messages import Message, needs_template, split_prefill
from mindspeed_rl_port.data.spans import Span


class ReleasedFormat(ChatFormat):
    """A single reply is its content and EOS, whatever the template would write."""

    def adapted(self, conversation: Conversation) -> Conversation:
        return conversation

    def demonstration(self, conversation: Conversation) -> Demonstration:
        *asked, reply = conversation.through_last_reply().messages
        if len(conversation.replies) > 1 or needs_template(reply):
            return super().demonstration(conversation)
        response = self._alone(reply)
        return Demonstration(self.prompt(conversation.of(asked))[1], response, np.ones(len(response), bool))

    def pair(self, prompt: Conversation, chosen: Message, rejected: Message) -> Pair:
        return Pair(self.prompt(prompt)[1], self._alone(chosen), self._alone(rejected))

    def _alone(self, reply: Message) -> Ids:
        return self._encoder.with_eos(self._encoder.ids(reply["content"]))

    def _prompt_pieces(self, conversation: Conversation) -> list[str]:
        history, prefill = split_prefill(conversation.messages)
        opening = self._writer.write(conversation.of(history), open_reply=True)
        return [opening + (prefill["content"] if prefill else "")]

    def _written(self, conversation: Conversation, turns: list[int]) -> tuple[str, list[Span]]:
        text, spans = self._writer.write(conversation, open_reply=False), []
        for turn in turns:
            span = self._finder.probed_span(conversation, turn, text)
            opening = self._finder.opening(conversation, turn)
            start = min(span.start, len(opening)) if turn and text.startswith(opening) else span.start
            spans.append(Span(start, span.stop))
        return text, spans
