"""The model, as one episode's agent calls it."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from mindspeed_rl_port.agents.dialogue import Dialogue, Reply, Template
from mindspeed_rl_port.agents.endpoint import Endpoint
from mindspeed_rl_port.agents.failures import ContextFullError, EpisodeOverError
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.data.messages import Message
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.packing.sample import Ints
from mindspeed_rl_port.rollout.turns import Request, Turn

_EPISODE_NUMBERS = count()


@dataclass(frozen=True)
class Chat:
    """What the policies of a run share, if its agent speaks in messages."""

    template: Template
    endpoint: Endpoint
    most_tokens: int  # of a turn's context and response together


class Exchange(NamedTuple):
    """A turn, with its words if the agent speaks in messages."""

    turn: Turn
    messages: Sequence[Message] = ()
    answer: Message = {}  # noqa: RUF012  # it is never changed
    text: str = ""  # of the answer, as verifiers get it
    malformed_calls: int = 0


class Policy:
    """It lives on the controller's loop. `reply` and calling it also work from any other loop."""

    def __init__(
        self,
        submit: Callable[[Request], Awaitable[Turn]],
        prompt: Prompt,
        seed: int,
        greedy: bool,
        chat: Chat | None = None,
    ) -> None:
        self.seed, self.number = seed, next(_EPISODE_NUMBERS)
        self.counts = Counter[str]()
        self.response_budget: int | None = None  # the tokens that may follow the first turn's context
        self.ran_out = False  # whether its latest call found no room
        self._submit, self._prompt, self._greedy, self._shared = submit, prompt, greedy, chat
        self._loop, self._numbers = asyncio.get_running_loop(), count()
        self._next_seed, self._is_over = seed, False
        self._first_context = 0
        self._exchanges: dict[int, Exchange] = {}  # by the order of the calls, which may end in another

    async def __call__(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Message:
        """The assistant's next message."""
        reply, _ = await self.reply(messages, tools, max_tokens, stop)
        return dict(_plain_copy(reply.message))

    async def reply(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> tuple[Reply, Turn]:
        self._check_open()
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise UserError(f"max_tokens must be a whole number above 0, not {max_tokens!r:.60}.")
        messages, tools, stop = _plain_copy(messages), _plain_copy(tools), _stop_strings(stop)
        asked = self._reply(messages, tools, max_tokens, stop)
        is_home = asyncio.get_running_loop() is self._loop
        number, reply, turn = await (
            asked if is_home else asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asked, self._loop))
        )
        self._check_open()  # It is kept only now, so that a turn whose caller gave up is not trained.
        self._exchanges[number] = Exchange(turn, messages, reply.message, reply.text, len(reply.malformed))
        return reply, turn

    async def sample(self, context: Ints) -> None:
        """A turn with no messages, for a prompt that is tokenised already."""
        self._exchanges[next(self._numbers)] = Exchange(await self._submit(self._request(context)))

    @property
    def opening(self) -> list[Message]:
        """The row's messages, which an agent starts from."""
        return self._dialogue.opening

    @property
    def base_url(self) -> str:
        return self._chat.endpoint.base_url

    @cached_property
    def api_key(self) -> str:
        self._check_open()
        return self._chat.endpoint.admit(self.reply)

    @property
    def is_served(self) -> bool:
        """Whether the endpoint has a key for it."""
        return "api_key" in vars(self)

    @property
    def turns(self) -> list[Turn]:
        return [exchange.turn for exchange in self.exchanges]

    @property
    def exchanges(self) -> list[Exchange]:
        return [self._exchanges[number] for number in sorted(self._exchanges)]

    def close(self) -> None:
        self._is_over = True
        if self.is_served:
            self._chat.endpoint.revoke(self.api_key)

    @property
    def _chat(self) -> Chat:
        assert self._shared, "this run's agent speaks in ids"
        return self._shared

    @cached_property
    def _dialogue(self) -> Dialogue:
        return Dialogue(self._chat.template, self._prompt)

    async def _reply(
        self, messages: Any, tools: Any, max_tokens: int | None, stop: tuple[str, ...]
    ) -> tuple[int, Reply, Turn]:
        self._check_open()
        context = self._dialogue.context(messages, tools)
        room, number = self._room_after(context.ids), next(self._numbers)
        turn = await self._submit(self._request(context.ids, min(room, max_tokens or room), stop))
        return number, self._dialogue.reply(context, turn), turn

    def _request(self, context: Ints, max_tokens: int | None = None, stop: tuple[str, ...] = ()) -> Request:
        seed = self._next_seed
        self._next_seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        return Request(context, seed, self._greedy, max_tokens, stop, self.number if self._shared else None)

    def _room_after(self, context: Ints) -> int:
        most, self._first_context = self._chat.most_tokens, self._first_context or len(context)
        if self.response_budget:
            most = min(most, self._first_context + self.response_budget)
        self.ran_out = len(context) >= most
        if self.ran_out:
            raise ContextFullError(
                f"A context of {len(context):,} tokens leaves no room for a reply within {most:,}. Raise "
                "rl_config.max_total_response_length, or max_prompt_length if tools' schemas take the room, "
                "and generate_config.max_model_len if it is set."
            )
        return most - len(context)

    def _check_open(self) -> None:
        if self._is_over:
            raise EpisodeOverError("This episode has ended, so its policy takes no more calls.")


Agent = Callable[[Prompt, Policy], Coroutine[Any, Any, float | None]]  # it may return a reward


def _plain_copy(value: Any) -> Any:
    """The agent goes on changing its own. The openai client's messages are pydantic models."""

    def as_json(item: Any) -> Any:
        if not hasattr(item, "model_dump"):
            fix = " For a function, pass transformers.utils.get_json_schema(function)." * callable(item)
            raise UserError(f"Messages and tools must be JSON, but they hold {item!r:.60}.{fix}")
        return item.model_dump(exclude_none=True)

    return json.loads(json.dumps(value, default=as_json))


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = () if stop is None else tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise UserError(f"stop must be text or a list of texts, none of them empty, not {stop!r:.60}.")
    return strings
