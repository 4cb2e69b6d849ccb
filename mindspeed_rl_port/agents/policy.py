"""An agent is an async function that calls the policy and ends. All of a batch's agents run at once."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mindspeed_rl_port.data.examples import Prompt
from mindspeed_rl_port.packing.sample import Ints
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.rollout.turns import Request, Turn

IDLE_SECONDS = 0.01  # between looks for a request, while no agent has one


@dataclass
class Policy:
    """The model, as one episode calls it. It keeps that episode's turns."""

    submit: Callable[[Request], "asyncio.Future[Turn]"]
    seed: int
    greedy: bool
    turns: list[Turn] = field(default_factory=list)

    async def sample(self, context: Ints, max_tokens: int | None = None) -> Turn:
        request = Request(context, self.seed, self.greedy, max_tokens)
        self.seed = int(np.random.SeedSequence(self.seed).generate_state(1, np.uint64)[0])
        turn = await self.submit(request)
        self.turns.append(turn)
        return turn


Attempt = tuple[Prompt, int]  # with its seed
Agent = Callable[[Prompt, Policy], Coroutine[Any, Any, None]]


async def single_turn(prompt: Prompt, policy: Policy) -> None:
    await policy.sample(prompt.ids)


def play(
    agent: Agent, attempts: Sequence[Attempt], greedy: bool, rollout: Rollout, check_stop: Callable[[], None]
) -> Iterator[tuple[int, tuple[Turn, ...]]]:
    """Each attempt's index and turns, as it ends. Agents and the sampler take turns to run."""
    awaited: dict[int, asyncio.Future[Turn]] = {}

    def submit(request: Request) -> asyncio.Future[Turn]:
        future = awaited[rollout.submit(request)] = asyncio.get_running_loop().create_future()
        return future

    ended: list[tuple[int, tuple[Turn, ...]]] = []

    async def run_agent(index: int, prompt: Prompt, seed: int) -> None:
        await agent(prompt, policy := Policy(submit, seed, greedy))
        ended.append((index, tuple(policy.turns)))

    async def run_agents() -> None:
        await asyncio.gather(*(run_agent(index, *attempt) for index, attempt in enumerate(attempts)))

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        everyone = runner.get_loop().create_task(run_agents())
        while not everyone.done():
            check_stop()
            if rollout.unfinished:
                for ticket, turn in rollout.step().items():
                    awaited.pop(ticket).set_result(turn)
            runner.run(asyncio.wait([everyone], timeout=0 if rollout.unfinished else IDLE_SECONDS))
            yield from ended
            ended.clear()
        everyone.result()
