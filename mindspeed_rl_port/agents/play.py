"""Runs an agent on many prompts at once. The agents and the sampler take turns on the controller's thread."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mindspeed_rl_port.agents.failures import ContextFullError, EpisodeError, EpisodeOverError
from mindspeed_rl_port.agents.policy import Agent, Chat, Policy
from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.errors import Note
from mindspeed_rl_port.rewards.outcomes import raised
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.rollout.turns import Request, Turn

IDLE_SECONDS = 0.002  # between looks for a request, while no agent has one
LONG_WAIT_SECONDS = 300
_HOPS = 16  # of the loop between two steps: enough for a result to reach its agent's next request

Attempt = tuple[Prompt, int]  # with its seed


async def single_turn(prompt: Prompt, policy: Policy) -> None:
    await policy.sample(prompt.ids)


@dataclass(frozen=True)
class Player:
    """A run's agent, and the terms on which it plays."""

    agent: Agent = single_turn
    chat: Chat | None = None
    timeout: float | None = None
    concurrency: int | None = None


class Ending(NamedTuple):
    policy: Policy  # it holds the turns
    reward: float | None = None  # the agent's own
    cause: str | None = None  # of its failure
    is_trainable: bool = True  # false: not even verifier_failure_score brings it into a batch


def play(
    player: Player,
    attempts: Sequence[Attempt],
    greedy: bool,
    rollout: Rollout,
    check_stop: Callable[[], None],
    note: Note,
) -> Iterator[tuple[int, Ending]]:
    """Each attempt's index and ending, as it ends."""
    requests, places = _Requests(rollout), asyncio.Semaphore(player.concurrency or len(attempts))
    ended: list[tuple[int, Ending]] = []

    async def attempt(index: int, prompt: Prompt, seed: int) -> None:
        async with places:
            policy = Policy(requests.submit, prompt, seed, greedy, player.chat)
            try:
                ended.append((index, await _ending(player, prompt, policy)))
            finally:
                policy.close()
                requests.drop(policy.number)

    async def attempt_all() -> None:
        await asyncio.gather(*(attempt(index, *each) for index, each in enumerate(attempts)))

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop, idle_since = runner.get_loop(), time.monotonic()
        everyone = loop.create_task(attempt_all())
        while not everyone.done():
            check_stop()
            if rollout.unfinished:
                finished = rollout.step()
                loop.run_until_complete(_let_agents_run(0))  # those that ended meanwhile get no more turns
                requests.deliver(finished)
                idle_since = time.monotonic()
            elif time.monotonic() - idle_since > LONG_WAIT_SECONDS:
                note("For minutes, no agent has called the model. rl_config.episode_timeout limits the wait.")
                idle_since = float("inf")
            loop.run_until_complete(_let_agents_run(0 if rollout.unfinished else IDLE_SECONDS))
            yield from ended
            ended.clear()
        everyone.result()
    rollout.cancel()  # the round stays open while episodes wait for their tools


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


class _Requests:
    """The rollout's tickets, as things to await."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self._awaited: dict[int, asyncio.Future[Turn]] = {}  # by ticket
        self._tickets: dict[int | None, set[int]] = {}  # by episode

    async def submit(self, request: Request) -> Turn:
        ticket = self._rollout.submit(request)
        turn = self._awaited[ticket] = asyncio.get_running_loop().create_future()
        (tickets := self._tickets.setdefault(request.episode, set())).add(ticket)
        try:
            return await turn
        finally:
            tickets.remove(ticket)
            if self._awaited.pop(ticket, None):  # its caller gave up
                self._rollout.withdraw(ticket)

    def deliver(self, finished: Mapping[int, Turn]) -> None:
        for ticket, turn in finished.items():
            if (awaited := self._awaited.pop(ticket, None)) and not awaited.done():
                awaited.set_result(turn)

    def drop(self, episode: int) -> None:
        """A call that the agent left running ends with it."""
        if episode not in self._tickets:
            return
        for ticket in self._tickets.pop(episode):
            if (awaited := self._awaited.pop(ticket, None)) and not awaited.done():
                awaited.set_exception(EpisodeOverError("This episode has ended."))
        self._rollout.drop(episode)
