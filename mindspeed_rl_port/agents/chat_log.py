"""An agent's episode in words, for verifiers and for the logs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from mindspeed_rl_port.agents.policy import Exchange
from mindspeed_rl_port.data.messages import Message
from mindspeed_rl_port.rollout.stops import TokenText


@dataclass(frozen=True)
class ChatLog:
    exchanges: Sequence[Exchange]  # one for each turn
    counts: Mapping[str, int]  # a Counter of tool_rounds, tool_calls and tool_errors
    token_text: TokenText

    @cached_property
    def messages(self) -> list[Message]:
        """The last turn's conversation, with its reply."""
        return [*self.exchanges[-1].messages, self.exchanges[-1].answer] if self.exchanges else []

    @property
    def num_asked(self) -> int:
        """How many of those messages came before the model's first."""
        starts = (self._place_of(exchange) for exchange in self.exchanges)
        return min(start for start in starts if start is not None)

    def as_row(self) -> dict[str, Any]:
        counts = {name: self.counts[name] for name in ("tool_calls", "tool_errors")}
        return {"messages": self.messages, **counts, "turns": list(self._turn_rows())}

    def _turn_rows(self) -> Iterator[dict[str, Any]]:
        for exchange in self.exchanges:
            turn, place = exchange.turn, self._place_of(exchange)
            yield {
                "prompt_ids": turn.context.tolist(),
                "response_ids": turn.ids.tolist(),
                "sampler_log_probs": turn.log_probs.tolist(),
                "versions": turn.versions.tolist(),
                "finish_reason": turn.finish_reason,
                "text": self.token_text.of([i for i in turn.ids.tolist() if i in self.token_text.known]),
                "messages_before": place,
            } | ({"messages": exchange.messages} if place is None else {})

    def _place_of(self, exchange: Exchange) -> int | None:
        """Of its reply among `messages`. None if it belongs to another conversation."""
        place = len(exchange.messages)
        return place if place < len(self.messages) and self.messages[:place] == exchange.messages else None


def without_prefills(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """A reply holds its prefill, so that message would show twice."""
    prefills = [m for exchange in exchanges for m in exchange.messages[-1:] if m.get("role") == "assistant"]

    def shown(exchange: Exchange) -> list[Message]:
        pairs = pairwise([*exchange.messages, exchange.answer])
        return [m for m, following in pairs if not (m in prefills and following.get("role") == "assistant")]

    return [exchange._replace(messages=shown(exchange)) for exchange in exchanges]
