"""Runs an agent on many prompts at once. The agents and the sampler take turns on one thread."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from mindspeed_rl_port.agents.failures import ContextFullError, EpisodeError
from mindspeed_rl_port.agents.policy import Agent, Chat, Policy
from mindspeed_rl_port.agents.requests import Awaited, Requests
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.errors import Note
from mindspeed_rl_port.rewards.outcomes import raised
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.run.saved_groups import SavedAttempt

IDLE_SECONDS = 0.002  # between looks for a request, while no agent has one
LONG_WAIT_SECONDS = 300
_HOPS = 16  # of the loop between two steps: enough for a result to reach its agent's next request


async def single_turn(prompt: Prompt, policy: Policy) -> None:
    await policy.sample(prompt.ids)


@dataclass(frozen=True)
class Player:
    """A run's agent, and the terms on which it plays."""

    agent: Agent = single_turn
    chat: Chat | None = None
    timeout: float | None = None
    concurrency: int | None = None
    with_routes: bool = False  # for turns that are trained under routing_replay


class Ending(NamedTuple):
    policy: Policy  # it holds the turns
    reward: float | None = None  # the agent's own
    cause: str | None = None  # of its failure
    is_trainable: bool = True  # false: not even verifier_failure_score brings it into a batch


class Attempt(NamedTuple):
    requests: Requests
    ending: asyncio.Task[Ending]


class _Loop(asyncio.SelectorEventLoop):
    """Its clock stands still between turns of play, so that no episode times out during an update."""

    def __init__(self) -> None:
        super().__init__()
        self._left_at, self._time_away = time.monotonic(), 0.0

    def time(self) -> float:
        return time.monotonic() - self._time_away

    @contextmanager
    def in_play(self) -> Iterator[None]:
        self._time_away += time.monotonic() - self._left_at
        try:
            yield
        finally:
            self._left_at = time.monotonic()


class Arena(AbstractContextManager["Arena"]):
    """Episodes move only within `settle` and `advance`, so they can wait while the weights are updated."""

    def __init__(self, player: Player, rollout: Rollout, note: Note) -> None:
        self._player, self._rollout, self._note = player, rollout, note
        self._loop = _Loop()
        self._runner = asyncio.Runner(loop_factory=lambda: self._loop)
        self._runner.get_loop()  # so that it closes ours
        self._places = asyncio.Semaphore(player.concurrency or sys.maxsize)
        self._awaited: Awaited = {}
        self._ended: list[Attempt] = []
        self._idle_since = self._loop.time()
        self.playing = 0  # attempts that have not been returned as ended

    def __exit__(self, *exception: object) -> None:
        self._runner.close()

    def start(self, prompt: Prompt, seed: int, greedy: bool, saved: SavedAttempt) -> Attempt:
        """A request that `saved` has a turn for gets that turn, or goes on from it."""
        requests = Requests(self._rollout, self._awaited, saved, self._player.with_routes)
        attempt = Attempt(requests, self._loop.create_task(self._play(prompt, seed, greedy, requests)))
        attempt.ending.add_done_callback(lambda _: self._ended.append(attempt))
        self.playing += 1
        return attempt

    def settle(self) -> list[Attempt]:
        """Lets the agents run until they wait. Returns the attempts that have ended since the last call."""
        with self._loop.in_play():
            self._loop.run_until_complete(_let_agents_run(0))
        return self._take_ended()

    def advance(self, in_background: bool = False) -> list[Attempt]:
        """The same, after one step of the sampler."""
        loop, rollout = self._loop, self._rollout
        with loop.in_play():
            if rollout.unfinished:
                finished = rollout.step(in_background)
                loop.run_until_complete(_let_agents_run(0))  # those that ended meanwhile get no more turns
                for ticket, turn in finished.items():
                    if (awaited := self._awaited.pop(ticket, None)) and not awaited.done():
                        awaited.set_result(turn)
                self._idle_since = loop.time()
            elif loop.time() - self._idle_since > LONG_WAIT_SECONDS:
                self._note(
                    "For minutes, no agent has called the model. rl_config.episode_timeout limits the wait."
                )
                self._idle_since = float("inf")
            loop.run_until_complete(_let_agents_run(0 if rollout.unfinished else IDLE_SECONDS))
        return self._take_ended()

    def _take_ended(self) -> list[Attempt]:
        ended, self._ended = self._ended, []
        self.playing -= len(ended)
        if ended and not self.playing:
            self._rollout.cancel()  # the round stays open while episodes wait for their tools
        return ended

    async def _play(self, prompt: Prompt, seed: int, greedy: bool, requests: Requests) -> Ending:
        async with self._places:
            policy = Policy(requests.submit, prompt, seed, greedy, self._player.chat)
            try:
                return await _ending(self._player, prompt, policy)
            finally:
                policy.close()
                requests.close(policy.number)


async def _let_agents_run(seconds: float) -> None:
    for pause in (seconds, *[0] * _HOPS):
        await asyncio.sleep(pause)


async def _ending(player: Player, prompt: Prompt, policy: Policy) -> Ending:
    reward = cause = None
    try:
        async with asyncio.timeout(player.timeout) as limit:
            reward = await player.agent(prompt, policy)
    except EpisodeError as error:
        return Ending(policy, cause=str(error), is_trainable=False)
    except Exception as error:
        if limit.expired():
            cause = f"the episode did not end within {player.timeout:g} s (rl_config.episode_timeout)"
        # A client of the endpoint passes a full context on as an error of its own.
        elif policy.turns and (_is_lack_of_room(error) or (policy.ran_out and policy.is_served)):
            policy.ran_out = True  # even if a call beside that one found room
        else:
            cause = f"the agent {raised(error).cause}"
    if not policy.turns:
        return Ending(policy, cause=cause or "the agent never called the policy", is_trainable=False)
    return Ending(policy, reward, cause)


def _is_lack_of_room(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_lack_of_room, error.exceptions))
    return isinstance(error, ContextFullError) or bool(error.__cause__ and _is_lack_of_room(error.__cause__))
